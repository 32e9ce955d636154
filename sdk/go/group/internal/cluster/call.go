package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"connectrpc.com/connect"

	"watchd"
	"watchd/internal/dial"
)

// ErrSessionEnded means that the leader no longer knows the session. That is for good.
var ErrSessionEnded = errors.New("the session has ended")

// classify gives a call's error the remedy that docs/protocol.md names for its code.
func classify(address string, err error) error {
	if err == nil {
		return nil
	}
	remedy := watchd.ErrUnavailable
	switch connect.CodeOf(err) {
	case connect.CodeNotFound:
		remedy = ErrSessionEnded
	case connect.CodeInvalidArgument, connect.CodeFailedPrecondition, connect.CodeOutOfRange:
		remedy = watchd.ErrInvalid
	case connect.CodeUnauthenticated, connect.CodePermissionDenied:
		remedy = watchd.ErrDenied
	}
	return fmt.Errorf("%w: %s: %v", remedy, address, err)
}

func prepare[Req, Res any](l *Link, address, method string, message *Req) (*connect.Client[Req, Res], *connect.Request[Req], error) {
	secret, err := dial.Secret(l.token)
	if err != nil {
		return nil, nil, connect.NewError(connect.CodeUnauthenticated, err)
	}
	request := connect.NewRequest(message)
	request.Header().Set("Watchd-Protocol", "1-2")
	if secret != "" {
		request.Header().Set("Authorization", "Bearer "+secret)
	}
	target := l.scheme + "://" + address + "/watchd.v1." + method
	return connect.NewClient[Req, Res](l.http, target, connect.WithGRPC(), connect.WithReadMaxBytes(messageBytesMax)), request, nil
}

// callLeader gives each coordinator at most limit.
func callLeader[Res, Req any](ctx context.Context, l *Link, method string, message *Req, limit time.Duration) (answer *Res, err error) {
	err = l.askLeader(ctx, func(address string) error {
		client, request, err := prepare[Req, Res](l, address, "CoordinatorService/"+method, message)
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		response, err := client.CallUnary(ctx, request)
		if err == nil {
			answer = response.Msg
		}
		return err
	})
	return answer, err
}

// stream has had its first message.
type stream[Res any] struct {
	*connect.ServerStreamForClient[Res]
	cancel context.CancelFunc
}

// open waits for the first message, since only that shows that the call was accepted.
func open[Res, Req any](ctx context.Context, l *Link, address, method string, message *Req) (*stream[Res], error) {
	client, request, err := prepare[Req, Res](l, address, method, message)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	late := time.AfterFunc(callTimeout, cancel)
	defer late.Stop()
	messages, err := client.CallServerStream(ctx, request)
	if err != nil {
		cancel()
		return nil, err
	}
	opened := &stream[Res]{messages, cancel}
	if opened.Receive() {
		return opened, nil
	}
	defer opened.close()
	if ctx.Err() != nil || opened.Err() == nil {
		return nil, fmt.Errorf("no answer within %v", callTimeout)
	}
	return nil, opened.Err()
}

// close cancels first: closing alone would read the stream to its end.
func (s *stream[Res]) close() {
	s.cancel()
	_ = s.Close()
}

// each gives visit every message until the stream ends, or visit returns false.
func (s *stream[Res]) each(visit func(*Res) bool) {
	defer s.close()
	for visit(s.Msg()) && s.Receive() {
	}
}
