package perdure

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	firstPause   = 50 * time.Millisecond
	longestPause = 500 * time.Millisecond

	// longPoll is how long a long poll asks the server to wait before it answers. callTimeout limits
	// one try of any call.
	longPoll    = 20 * time.Second
	callTimeout = 30 * time.Second
)

// retryCall calls try until it succeeds, the server refuses it, or ctx ends. An INTERNAL error gets
// only three tries, because the server may never be able to handle that request.
func retryCall(ctx context.Context, try func(context.Context) error) error {
	internalErrors := 0

	for delay := firstPause; ; delay = min(2*delay, longestPause) {
		limited, cancel := context.WithTimeout(ctx, callTimeout)
		err := try(limited)
		cancel()

		if status.Code(err) == codes.Internal {
			internalErrors++
		}

		if err == nil || refused(err) || internalErrors == 3 {
			return err
		}

		if !pause(ctx, delay/2+rand.N(delay/2)) {
			return fmt.Errorf("%w (last try: %w)", context.Cause(ctx), err)
		}
	}
}

// unary is a method of a generated client.
type unary[Request, Response any] func(context.Context, Request, ...grpc.CallOption) (Response, error)

// call sends one request, and retries it unchanged by the rules of retryCall.
func call[Request, Response any](ctx context.Context, method unary[Request, Response], request Request) (Response, error) {
	var response Response

	err := retryCall(ctx, func(ctx context.Context) (err error) {
		response, err = method(ctx, request)
		return err
	})

	return response, err
}

// callWithin is like call, but gives up after the limit if ctx has no deadline.
func callWithin[Request, Response any](ctx context.Context, limit time.Duration, method unary[Request, Response], request Request) (Response, error) {
	ctx, cancel := withDefaultTimeout(ctx, limit)
	defer cancel()

	return call(ctx, method, request)
}

func withDefaultTimeout(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	if _, limited := ctx.Deadline(); limited {
		return ctx, func() {}
	}

	return context.WithTimeout(ctx, limit)
}

// pause sleeps, and returns false if ctx ended first.
func pause(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

func fromSeconds(seconds float64) time.Duration {
	return time.Duration(seconds * float64(time.Second))
}

// optionalSeconds converts a duration to seconds, and returns nil (an unset field) for zero.
func optionalSeconds(duration time.Duration) *float64 {
	return unlessZero(duration.Seconds())
}

func unlessZero[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}

	return &value
}
