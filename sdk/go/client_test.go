package perdure_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"perdure"
	pb "perdure/perdurev1"
)

var awaitPayment = perdure.Stage{Name: "payment", WaitForSignal: &perdure.SignalWait{}}

func TestAnIdempotencyKeyStartsOneRun(t *testing.T) {
	r := newRig(t)
	options := &perdure.StartOptions{IdempotencyKey: r.start("unserved", nil).ID, Labels: map[string]string{"shop": "eu"}}

	first, err := r.client.Start(r.ctx, "unserved", 1, options)
	must(t, err)
	second, err := r.client.Start(r.ctx, "unserved", 1, options)
	must(t, err)

	equal(t, second.ID, first.ID)
	equal(t, [2]bool{first.Existed, second.Existed}, [2]bool{false, true})
	equal(t, r.view(r.client.Run(first.ID)).Labels["shop"], "eu")

	_, err = r.client.Start(r.ctx, "unserved", 2, options)
	equal(t, status.Code(err), codes.AlreadyExists)
}

func TestASignalBecomesItsWaitsOutput(t *testing.T) {
	r := newRig(t)
	run := r.startStages(awaitPayment, perdure.Stage{Name: "rest", Sleep: time.Millisecond})

	for _, want := range []pb.SignalResult{pb.SignalResult_SIGNAL_RESULT_DELIVERED, pb.SignalResult_SIGNAL_RESULT_DUPLICATE} {
		got, err := run.Signal(r.ctx, perdure.Signal{Name: "payment", Payload: 12, ID: "once"})
		must(t, err)
		equal(t, got, want)
	}

	must(t, run.Result(r.ctx, nil))
	equal(t, r.view(run).Stage("payment").OutputJson, "12")
}

func TestARunOutlivesAWaitAndEndsWhenCancelled(t *testing.T) {
	r := newRig(t)
	run := r.startStages(awaitPayment)

	brief, cancel := context.WithTimeout(r.ctx, 50*time.Millisecond)
	defer cancel()

	equal(t, errors.Is(run.Result(brief, nil), context.DeadlineExceeded), true)
	equal(t, r.view(run).Status, pb.RunStatus_RUN_STATUS_RUNNING)

	must(t, run.Cancel(r.ctx))
	equal(t, run.Result(r.ctx, nil), perdure.ErrRunCancelled)
}

func TestAFailedRunTellsItsStageAndDetails(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "declines", func(context.Context, *perdure.Task, struct{}) (any, error) {
		return nil, &perdure.Failure{Code: "CARD", Message: "declined", Details: []int{51}}
	})
	r.serve()

	failed := r.failure(r.startStages(perdure.Stage{Name: "charge", Handler: "declines"}), "CARD", "declined")
	equal(t, failed.Stage, "charge")
	equal(t, string(failed.Details), "[51]")
}

func TestApprovalsAreDecided(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "asks", func(context.Context, *perdure.Task, struct{}) (any, error) {
		return &perdure.Approval{Message: "Refund?"}, nil
	})
	r.serve()

	run := r.startStages(perdure.Stage{Name: "first", Handler: "asks"}, perdure.Stage{Name: "second", Approval: &perdure.Approval{}})
	r.eventually("it asked", func() bool { return r.view(run).Stage("first").ApprovalMessage == "Refund?" })

	must(t, run.Approve(r.ctx, "first", "ada", "fine"))
	must(t, run.Reject(r.ctx, "second", "bob", "too much"))

	r.failure(run, perdure.CodeBusinessRejected, "too much")
	equal(t, r.view(run).Stage("first").Decision.By, "ada")
}

func TestWhatCannotSucceedIsNotRepeated(t *testing.T) {
	r := newRig(t)

	equal(t, status.Code(r.client.Run("unknown").Result(r.ctx, nil)), codes.NotFound)

	_, err := r.client.StartPipeline(r.ctx, perdure.Pipeline{Name: "empty"}, nil)
	equal(t, status.Code(err), codes.InvalidArgument)

	_, err = r.client.Start(r.ctx, "unserved", nil, &perdure.StartOptions{IdempotencyKey: "\xff"})
	_, isFailure := errors.AsType[*perdure.Failure](err)
	equal(t, isFailure, true)

	run := r.startStages(awaitPayment)
	must(t, r.client.Close())
	equal(t, status.Code(run.Result(r.ctx, nil)), codes.Canceled)
	equal(t, r.ctx.Err(), nil)
}

func TestAClientLeavesAServerThatCannotServe(t *testing.T) {
	r := newRig(t)

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)

	var refusals atomic.Int32
	failing := grpc.NewServer(grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error {
		refusals.Add(1)
		return status.Error(codes.Unavailable, "the server's database is unavailable")
	}))
	go failing.Serve(listener)
	t.Cleanup(failing.Stop)

	// Some clients begin at each address. The chance that all 30 begin at the same one is below 1 in 10^8.
	beganAtFailing := map[bool]bool{}
	for range 30 {
		client, err := perdure.NewClient(perdure.Connection{Address: listener.Addr().String() + "," + shared.address})
		must(t, err)

		before := refusals.Load()
		_, err = client.Start(r.ctx, "unserved", nil, nil)
		must(t, err)
		must(t, client.Close())
		beganAtFailing[refusals.Load() > before] = true
	}

	equal(t, len(beganAtFailing), 2)
}

func TestAStatusThatOnlyANewerServerHasIsAnError(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)

	newer := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		return stream.SendMsg(&pb.GetResultResponse{Status: 99})
	}))
	go newer.Serve(listener)
	t.Cleanup(newer.Stop)

	r := rigWith(t, at(listener.Addr().String()))
	err = r.client.Run("any").Result(r.ctx, nil)
	equal(t, err != nil && strings.Contains(err.Error(), "upgrade the library"), true)
}

func TestAClientCanSeeTheVersionsOfTheServerAndTheWorkers(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "versioned", func(context.Context, *perdure.Task, struct{}) (int, error) { return 1, nil })
	r.serve()

	version, err := r.client.ServerVersion(r.ctx)
	must(t, err)

	r.eventually("the worker is listed with its SDK", func() bool {
		listed, err := pb.NewRunServiceClient(r.client.Channel()).ListWorkers(r.ctx, &pb.ListWorkersRequest{})
		must(t, err)
		return slices.ContainsFunc(listed.Workers, func(worker *pb.WorkerView) bool { return worker.Sdk == "go/"+version })
	})
}
