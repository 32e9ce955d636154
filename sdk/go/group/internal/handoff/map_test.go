package handoff

import (
	"testing"

	"watchd/group/internal/pb"
	"watchd/internal/shard"
)

func TestAKeysServerIsItsOwnerOrWhoeverHasItLoaded(t *testing.T) {
	known, err := NewMap(&pb.Group{
		Ranges: []*pb.GroupRange{
			{Owner: 1, Next: 2},
			{Start: []byte("b"), Owner: 1, Next: 2, Prepared: true, Releasing: true},
			{Start: []byte("c"), Owner: 1, Releasing: true},
			{Start: []byte("e"), Next: 2},
		},
		Reshape: &pb.Reshape{
			Parts: []*pb.GroupRange{{Start: []byte("c"), Next: 3, Prepared: true}, {Start: []byte("d")}},
			End:   []byte("e"),
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	for key, server := range map[shard.Key]uint64{"": 1, "az": 1, "b": 2, "c": 3, "d": 0, "e": 0} {
		if got := known.ServerOf(key); got != server {
			t.Errorf("%q is served by %d, not %d", key, got, server)
		}
	}
	if parts := known.AssignedTo(3); len(parts) != 1 || parts[0].Keys != (shard.Range{Start: "c", End: "d"}) {
		t.Errorf("member 3 is to load %v", parts)
	}
}

func TestAMapWithAGapOrAnOverlapIsRefused(t *testing.T) {
	b := &pb.GroupRange{Start: []byte("b")}
	for _, ranges := range [][]*pb.GroupRange{nil, {b}, {{}, b, b}} {
		if _, err := NewMap(&pb.Group{Ranges: ranges}); err == nil {
			t.Errorf("%v was taken", ranges)
		}
	}
}
