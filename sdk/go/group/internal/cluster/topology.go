package cluster

import (
	"context"
	"errors"
	"slices"

	"watchd"
	"watchd/group/internal/pb"
	"watchd/internal/backoff"
)

// Topology fetches it whole, from the first node that answers.
func (l *Link) Topology(ctx context.Context) (*pb.Topology, error) {
	topologies, err := l.watchTopology(ctx, false)
	if err != nil {
		return nil, err
	}
	defer topologies.close()
	l.learn(topologies.Msg().Topology)
	return topologies.Msg().Topology, nil
}

// FollowTopology keeps the list of coordinators up to date, until ctx ends.
func (l *Link) FollowTopology(ctx context.Context) {
	for retries := backoff.Cluster(); retries.Wait(ctx) == nil; {
		if topologies, err := l.watchTopology(ctx, true); err == nil {
			topologies.each(func(update *pb.WatchTopologyResponse) bool {
				l.learn(update.Topology)
				return true
			})
		}
	}
}

func (l *Link) watchTopology(ctx context.Context, takesChanges bool) (*stream[pb.WatchTopologyResponse], error) {
	l.mutex.Lock()
	sources := slices.Concat(l.seeds, l.nodes)
	l.mutex.Unlock()
	var failure error
	for _, address := range sources {
		request := &pb.WatchTopologyRequest{TakesChanges: takesChanges}
		topologies, err := open[pb.WatchTopologyResponse](ctx, l, address, "ClusterService/WatchTopology", request)
		if err == nil {
			return topologies, nil
		}
		if err = classify(address, err); failure == nil || errors.Is(err, watchd.ErrDenied) {
			failure = err
		}
	}
	return nil, failure
}

func (l *Link) learn(topology *pb.Topology) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	// A message that only continues the tables of another names no coordinator.
	if len(topology.GetCoordinators()) == 0 || topology.Revision < l.revision {
		return
	}
	l.revision = topology.Revision
	l.coordinators = topology.Coordinators
	l.nodes = nil
	for _, node := range topology.Nodes {
		l.nodes = append(l.nodes, node.Address)
	}
}

// WatchGroup gives visit the group at each change, or nil while it has no members, until the
// stream ends or visit returns false. It fails only if no stream began.
func (l *Link) WatchGroup(ctx context.Context, name string, visit func(*pb.Group) bool) error {
	var groups *stream[pb.WatchGroupResponse]
	err := l.askLeader(ctx, func(address string) (err error) {
		groups, err = open[pb.WatchGroupResponse](ctx, l, address, "CoordinatorService/WatchGroup", &pb.WatchGroupRequest{Group: name})
		return err
	})
	if err == nil {
		groups.each(func(update *pb.WatchGroupResponse) bool { return visit(update.Group) })
	}
	return err
}
