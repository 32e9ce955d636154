package handoff

import (
	"errors"
	"slices"
	"sort"

	"watchd/group/internal/pb"
	"watchd/internal/shard"
)

// Range is some keys, and who has them.
type Range struct {
	Ownership
	Keys shard.Range
}

// Map is a group at one revision. It never changes.
type Map struct {
	Revision uint64
	// Members is by session.
	Members map[uint64]*pb.Member
	// Ranges are sorted, and cover every key once.
	Ranges []Range
	// parts are being loaded for a split or a merge. None has an owner yet.
	parts []Range
}

// NewMap fails unless every key has exactly one range.
func NewMap(group *pb.Group) (*Map, error) {
	m := &Map{Revision: group.Revision, Members: map[uint64]*pb.Member{}}
	for _, member := range group.Members {
		m.Members[member.Session] = member
	}
	m.Ranges = bounded(group.Ranges, nil)
	m.parts = bounded(group.Reshape.GetParts(), group.Reshape.GetEnd())
	isSorted := len(m.Ranges) > 0 && m.Ranges[0].Keys.Start == ""
	for i := 1; i < len(m.Ranges); i++ {
		isSorted = isSorted && m.Ranges[i-1].Keys.Start < m.Ranges[i].Keys.Start
	}
	if !isSorted {
		return nil, errors.New("the group's ranges do not cover every key once")
	}
	return m, nil
}

func bounded(sent []*pb.GroupRange, end []byte) []Range {
	ranges := make([]Range, len(sent))
	for i, r := range slices.Backward(sent) {
		ranges[i].Keys = shard.Range{Start: shard.Key(r.Start), End: shard.Key(end)}
		ranges[i].Ownership = Ownership{
			ID:          r.Id,
			Epoch:       r.Epoch,
			Owner:       r.Owner,
			Next:        r.Next,
			IsPrepared:  r.Prepared,
			IsReleasing: r.Releasing,
			Floor:       Version{r.Floor.GetHistory(), r.Floor.GetLsn()},
			HasFloor:    r.Floor != nil,
		}
		end = r.Start
	}
	return ranges
}

// RangeOf returns the range that holds key.
func (m *Map) RangeOf(key shard.Key) *Range {
	above := sort.Search(len(m.Ranges), func(i int) bool { return m.Ranges[i].Keys.Start > key })
	return &m.Ranges[above-1]
}

// AssignedTo returns the ranges and parts that member owns, or is asked to load.
func (m *Map) AssignedTo(member uint64) []Range {
	isOthers := func(r Range) bool { return r.Owner != member && r.Next != member }
	return slices.DeleteFunc(slices.Concat(m.Ranges, m.parts), isOthers)
}

// ServerOf returns the member that serves key, or that has it loaded and is about to, or zero.
func (m *Map) ServerOf(key shard.Key) uint64 {
	r := m.RangeOf(key)
	if r.Owner != 0 && !r.IsReleasing {
		return r.Owner
	}
	if at := slices.IndexFunc(m.parts, func(part Range) bool { return part.Keys.Contains(key) }); at >= 0 {
		r = &m.parts[at]
	}
	if r.IsPrepared {
		return r.Next
	}
	return 0
}

// AddressOf returns what a member advertises, or "" if there is no such member.
func (m *Map) AddressOf(member uint64) string { return m.Members[member].GetAddress() }

// CountOwned returns how many ranges member owns.
func (m *Map) CountOwned(member uint64) (count int) {
	for _, r := range m.Ranges {
		if r.Owner == member {
			count++
		}
	}
	return count
}
