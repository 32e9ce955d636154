package group

import (
	"cmp"
	"context"
	"log/slog"

	"watchd"
	"watchd/group/internal/cluster"
	"watchd/group/internal/handoff"
	"watchd/group/internal/pb"
	"watchd/internal/watched"
)

// Join makes this process a member. Its ranges are loaded and granted in the background: see
// [Group.Ready]. ctx bounds only the joining. The member reaches the coordinators at the addresses
// that they advertise, with the client's token, TLS and route.
func Join(ctx context.Context, client *watchd.Client, config Config) (*Group, error) {
	tables, err := config.check()
	if err != nil {
		return nil, err
	}
	settings := client.Config()
	link, err := cluster.NewLink(settings)
	if err != nil {
		return nil, err
	}
	g := &Group{
		address:      config.Advertise,
		link:         link,
		log:          cmp.Or(config.Logger, slog.Default()).With("group", config.Name),
		timeout:      settings.Timeout,
		readTimeout:  settings.ReadTimeout,
		budget:       budget{capacity: config.Capacity},
		readsThrough: make(chan struct{}, readsThroughMax),
		latest:       watched.New[*handoff.Map](nil),
		phase:        watched.New(phase{stage: joining}),
		left:         make(chan struct{}),
	}
	var session *cluster.Session
	err = retry(ctx, g.timeout, func() error { return g.describe(ctx, client, config, tables) })
	if err == nil {
		err = retry(ctx, g.timeout, func() (err error) {
			session, err = g.openSession(ctx)
			return err
		})
	}
	if err != nil {
		link.Close()
		return nil, err
	}

	running, stop := context.WithCancel(context.Background())
	g.stop = stop
	g.leaving, g.beginLeaving = context.WithCancel(running)
	g.spawn(func() { link.FollowTopology(running) })
	g.spawn(func() { g.followMaps(running) })
	g.spawn(func() {
		defer close(g.left)
		g.leaveErr = g.remain(running, session)
	})
	return g, nil
}

// describe finds the layout, the role, and where to cut the group if it is new.
func (g *Group) describe(ctx context.Context, client *watchd.Client, config Config, tables []tableSpec) error {
	topology, err := g.link.Topology(ctx)
	if err != nil {
		return err
	}
	if g.layout, err = newLayout(ctx, client, config, tables, topology); err != nil {
		return err
	}
	if err := g.layout.probe(ctx); err != nil {
		return err
	}
	g.role = g.layout.role(config)
	err = g.link.WatchGroup(ctx, config.Name, func(group *pb.Group) bool {
		g.noteMap(group)
		return false
	})
	if err == nil && g.cuts.Load() == nil {
		cuts, failure := g.layout.sampleCuts(ctx)
		if err = failure; err == nil {
			g.cuts.Store(&cuts)
		}
	}
	return err
}
