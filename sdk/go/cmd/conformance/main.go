// Conformance is the worker that the project's conformance suite drives. See docs/reference/conformance.md.
package main

import (
	"log"
	"time"

	"perdure"
)

func main() {
	worker := perdure.NewWorker(perdure.WorkerOptions{})

	perdure.Handle(worker, "echo", echo)
	perdure.Handle(worker, "add", add)
	perdure.Handle(worker, "large", large)
	perdure.Handle(worker, "count", count)
	perdure.Handle(worker, "measure", measure)
	perdure.Handle(worker, "describe", describe)
	perdure.Handle(worker, "fail", fail)
	perdure.Handle(worker, "crash", crash)
	perdure.Handle(worker, "unsendable", unsendable)
	perdure.Handle(worker, "ask", ask)
	perdure.Handle(worker, "edit", edit)
	perdure.Handle(worker, "hold", hold)
	perdure.Handle(worker, "trip", trip)
	perdure.Handle(worker, "note", note)
	perdure.Handle(worker, "grow", grow)
	perdure.Handle(worker, "emit", emit)
	perdure.Handle(worker, "pin", pin)
	perdure.Handle(worker, "upload", upload)
	perdure.Handle(worker, "download", download)
	perdure.Handle(worker, "elsewhere", echo, perdure.WithQueue("unlisted"))
	perdure.Handle(worker, "client", useClient)

	perdure.Handle(worker, "hurried", hold,
		perdure.WithTimeout(500*time.Millisecond),
		perdure.WithRetry(perdure.Retry{MaxRetries: 1, Interval: 10 * time.Millisecond}),
	)

	if err := worker.RunUntilSignal(); err != nil {
		log.Fatal(err)
	}
}
