// The carrier whose handler is in Go.
package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"perdure"
)

type Parcel struct {
	Kilos   int     `json:"kilos"`
	Seconds float64 `json:"seconds"`
}

type Quote struct {
	Carrier string `json:"carrier"`
	Cents   int    `json:"cents"`
}

func quoteByRail(ctx context.Context, task *perdure.Task, parcel Parcel) (Quote, error) {
	task.Log.Info("asking the railway")

	select {
	case <-time.After(time.Duration(parcel.Seconds * float64(time.Second))):
		return Quote{Carrier: "rail", Cents: 900 + 50*parcel.Kilos}, nil
	case <-ctx.Done():
		fmt.Println("the railway stopped:", context.Cause(ctx))
		return Quote{}, ctx.Err()
	}
}

func main() {
	worker := perdure.NewWorker(perdure.WorkerOptions{})
	perdure.Handle(worker, "quote_by_rail", quoteByRail)

	if err := worker.RunUntilSignal(); err != nil {
		log.Fatal(err)
	}
}
