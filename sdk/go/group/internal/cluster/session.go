package cluster

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"watchd"
	"watchd/group/internal/clock"
	"watchd/group/internal/handoff"
	"watchd/group/internal/pb"
	"watchd/internal/backoff"
)

const renewRetryPause = 50 * time.Millisecond

// Session is one membership of a group, with its lease.
type Session struct {
	ID    uint64
	Lease handoff.Lease

	link    *Link
	length  time.Duration
	renewal time.Duration
}

// OpenSession joins a group. revision is the highest that the caller has seen in a map of it.
func (l *Link) OpenSession(ctx context.Context, address string, role *pb.MemberRole, revision uint64) (*Session, error) {
	l.mutex.Lock()
	revision = max(revision, l.revision)
	l.mutex.Unlock()
	request := &pb.OpenSessionRequest{Address: address, HighestSeen: revision, Role: &pb.OpenSessionRequest_Member{Member: role}}
	sent := clock.Now()
	opened, err := callLeader[pb.OpenSessionResponse](ctx, l, "OpenSession", request, callTimeout)
	if err != nil {
		return nil, err
	}
	session := &Session{
		ID:      opened.Session,
		link:    l,
		length:  time.Duration(opened.LeaseMillis) * time.Millisecond,
		renewal: time.Duration(opened.RenewMillis) * time.Millisecond,
	}
	session.Lease.Extend(sent, session.length)
	return session, nil
}

// KeepAlive renews the lease, until the session or ctx ends.
func (s *Session) KeepAlive(ctx context.Context, log *slog.Logger, copies func() map[uint64]*pb.CopyReport) {
	for pause := time.Duration(0); backoff.Sleep(ctx, pause) == nil; {
		report := &pb.MemberReport{Copies: copies()}
		sent := clock.Now()
		report.LeaseUsedPercent = uint32(100 - 100*s.Lease.Remaining(sent)/max(s.length, 1))
		request := &pb.RenewRequest{Session: s.ID, Report: &pb.RenewRequest_Member{Member: report}}
		_, err := callLeader[pb.RenewResponse](ctx, s.link, "Renew", request, s.length/3)
		pause = s.renewal
		switch {
		case err == nil:
			s.Lease.Extend(sent, s.length)
		case errors.Is(err, ErrSessionEnded):
			return
		case errors.Is(err, watchd.ErrUnavailable):
			pause = renewRetryPause
		default:
			log.Warn("the lease is not being renewed", "error", err)
		}
	}
}

// Prepared says that a range is loaded. As with the next two, the group's map shows what came of it.
func (s *Session) Prepared(ctx context.Context, id uint64) error {
	return s.handoff(ctx, &pb.HandoffRequest{Step: &pb.HandoffRequest_Prepared{Prepared: id}})
}

// Released says that a range is no longer served.
func (s *Session) Released(ctx context.Context, id uint64, release handoff.Release) error {
	released := &pb.Released{Range: id, Epoch: release.Epoch, Served: EncodeVersion(release.Served)}
	return s.handoff(ctx, &pb.HandoffRequest{Step: &pb.HandoffRequest_Released{Released: released}})
}

// Leave asks for all of the session's ranges to be handed to others.
func (s *Session) Leave(ctx context.Context) error {
	return s.handoff(ctx, &pb.HandoffRequest{Step: &pb.HandoffRequest_Leave{Leave: true}})
}

func (s *Session) handoff(ctx context.Context, request *pb.HandoffRequest) error {
	request.Session = s.ID
	_, err := callLeader[pb.HandoffResponse](ctx, s.link, "Handoff", request, callTimeout)
	return err
}

// Close needs the caller to have stopped serving. If it fails, the session expires instead.
func (s *Session) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	_, err := callLeader[pb.CloseSessionResponse](ctx, s.link, "CloseSession", &pb.CloseSessionRequest{Session: s.ID}, callTimeout)
	if errors.Is(err, ErrSessionEnded) {
		return nil
	}
	return err
}

// EncodeVersion gives nil for nil.
func EncodeVersion(version *handoff.Version) *pb.Version {
	if version == nil {
		return nil
	}
	return &pb.Version{History: version.History, Lsn: version.LSN}
}
