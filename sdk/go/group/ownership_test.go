//go:build cluster

package group_test

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"testing"
	"time"

	"watchd"
	"watchd/group"
)

func TestEachKeyHasOneOwnerAndLeavingIsWarm(t *testing.T) {
	t.Parallel()
	table := items(t, "handed")
	client := connect(t, nil)
	members := map[string]*group.Group{}
	for _, name := range []string{"a", "b"} {
		members[name] = join(t, client, group.Config{Advertise: name, Tables: []group.AnyTable{table}})
	}
	eventually(t, "both serve", func() bool { return serves(members["a"]) && serves(members["b"]) })

	// Each read starts at a, and follows what the members say of the owner.
	last := map[int]group.Answer[[]item]{}
	owners := map[string]bool{}
	readAll := func(fresh watchd.Fresh, added int) {
		clear(owners)
		for id := 1; id <= 40; id += 3 {
			owner := "a"
			eventually(t, "an owner answers", func() bool {
				answer, err := group.Read(t.Context(), members[owner], group.Key{strconv.Itoa(id)}, fresh, scan(table))
				if other := new(group.NotOwnerError); errors.As(err, &other) {
					owner = cmp.Or(other.Owner, "b")
					return false
				}
				if err != nil || !slices.Equal(answer.Value, []item{{id, id + added}}) {
					t.Fatalf("key %d gave %+v: %v", id, answer, err)
				}
				if before, isKnown := last[id]; answer.Epoch == 0 || answer.Epoch < before.Epoch || (isKnown && !answer.Version.Covers(before.Version)) {
					t.Fatalf("key %d gave %+v after %+v", id, answer, before)
				}
				last[id] = answer
				return true
			})
			owners[owner] = true
		}
	}
	readAll(watchd.Any(), 0)
	if len(owners) != 2 {
		t.Errorf("only %v answered", owners)
	}
	sql(t, "UPDATE handed SET n = n + 1")
	readAll(watchd.Linearizable(), 1)
	sql(t, "UPDATE handed SET n = n + 1")
	written, err := client.Barrier(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	readAll(watchd.AtLeast(written), 2)
	readAll(watchd.Within(time.Second), 2)

	left := make(chan error, 1)
	go func() { left <- members["a"].Leave(t.Context()) }()
	for len(left) == 0 {
		readAll(watchd.Any(), 2)
	}
	readAll(watchd.Any(), 2)
	if err := <-left; err != nil || owners["a"] || members["a"].IsReady() || !members["b"].IsReady() {
		t.Errorf("after a has left, %v answered: %v", owners, err)
	}
}

func TestALeaseThatLapsesDuringAReadFailsItAndTheMemberRejoins(t *testing.T) {
	t.Parallel()
	table := items(t, "lapsed")
	wire := newNetwork(t)
	a := join(t, connect(t, wire.route), group.Config{Advertise: "a", Tables: []group.AnyTable{table}})
	key := group.Key{"7"}
	first, err := group.Read(t.Context(), a, key, watchd.Any(), scan(table))
	if err != nil {
		t.Fatal(err)
	}

	var b *group.Group
	var second group.Answer[[]item]
	stale, err := group.Read(t.Context(), a, key, watchd.Any(), func(snapshot group.Snapshot) ([]item, error) {
		wire.cut()
		sql(t, "UPDATE lapsed SET n = 0")
		b = join(t, connect(t, nil), group.Config{Advertise: "b", Tables: []group.AnyTable{table}})
		eventually(t, "b owns the key", func() bool {
			second, _ = group.Read(t.Context(), b, key, watchd.Any(), scan(table))
			return second.Epoch != 0
		})
		return scan(table)(snapshot)
	})
	if !errors.Is(err, group.ErrLeaseLapsed) || stale.Value != nil {
		t.Errorf("the old owner gave %+v: %v", stale, err)
	}
	if second.Epoch <= first.Epoch || !slices.Equal(second.Value, []item{{7, 0}}) {
		t.Errorf("the new owner gave %+v after %+v", second, first)
	}

	wire.heal()
	b.Close()
	var third group.Answer[[]item]
	eventually(t, "a owns the key again", func() bool {
		third, _ = group.Read(t.Context(), a, key, watchd.Any(), scan(table))
		return third.Epoch != 0
	})
	if third.Epoch <= second.Epoch || !slices.Equal(third.Value, second.Value) {
		t.Errorf("after joining again, a gave %+v", third)
	}
}

func TestAKeyThatFitsNoMemberIsReadThroughTheNodes(t *testing.T) {
	t.Parallel()
	table := items(t, "unowned")
	member := join(t, connect(t, nil), group.Config{Advertise: "a", Tables: []group.AnyTable{table}, ShardBy: "n", Capacity: 1})
	sql(t, "UPDATE unowned SET n = 7 WHERE id = 8")
	answer, err := group.Read(t.Context(), member, group.Key{"7"}, watchd.Any(), scan(table))
	if err != nil || answer.Epoch != 0 || !slices.Equal(answer.Value, []item{{7, 7}, {8, 7}}) {
		t.Errorf("it gave %+v: %v", answer, err)
	}
}
