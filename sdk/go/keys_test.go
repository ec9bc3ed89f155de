package perdure_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"perdure"
	pb "perdure/perdurev1"
)

// firstRelease starts any run, and has no GetServerInfo.
type firstRelease struct {
	pb.UnimplementedRunServiceServer
}

func (firstRelease) StartRun(context.Context, *pb.StartRunRequest) (*pb.StartRunResponse, error) {
	return &pb.StartRunResponse{RunId: "any"}, nil
}

func TestAKeyIsNotSentToAServerThatWouldIgnoreIt(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)

	older := grpc.NewServer()
	pb.RegisterRunServiceServer(older, firstRelease{})
	go older.Serve(listener)
	t.Cleanup(older.Stop)

	r := rigWith(t, at(listener.Addr().String()))
	equal(t, r.start("unserved", nil).ID, "any")

	_, err = r.client.Start(r.ctx, "unserved", nil, &perdure.StartOptions{Key: "a"})
	equal(t, status.Code(err), codes.Unimplemented)
	equal(t, strings.Contains(err.Error(), "upgrade the server"), true)
}

func TestACallNamesItsIDAfterATimeoutAndOutlastsARestart(t *testing.T) {
	t.Parallel()

	own := ownServer(t)
	r := rigWith(t, at(own.address))
	run := r.startStages(awaitPayment)

	hurried, cancel := context.WithTimeout(r.ctx, 50*time.Millisecond)
	defer cancel()

	err := run.Call(hurried, perdure.Call{Name: "early", ID: "first"}, nil)
	equal(t, errors.Is(err, context.DeadlineExceeded) && strings.Contains(err.Error(), `"first"`), true)

	answered := make(chan error, 1)
	go func() { answered <- run.Call(r.ctx, perdure.Call{Name: "unread"}, nil) }()

	r.eventually("the call is stored", func() bool {
		unread := r.view(run).UnreadSignals
		return len(unread) > 0 && unread[len(unread)-1].Name == "unread"
	})
	own.kill()
	must(t, own.start())

	must(t, run.Cancel(r.ctx))
	equal(t, status.Code(receive(r, answered)), codes.FailedPrecondition)
}
