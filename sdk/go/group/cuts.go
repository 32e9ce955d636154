package group

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"watchd"
	"watchd/group/internal/handoff"
	"watchd/internal/shard"
)

const (
	// firstRanges is how many a new group is cut into, if its table has that many shard keys.
	firstRanges = 16
	sampleKeys  = 4096
	// sampleTimeMax bounds Join on a large table. The leader splits a range that turns out too large.
	sampleTimeMax = 5 * time.Second
)

// sampleCuts says where to cut a new group, so that its first ranges hold about as many rows each.
func (l *layout) sampleCuts(ctx context.Context) ([]shard.Key, error) {
	limited, cancel := context.WithTimeout(ctx, sampleTimeMax)
	defer cancel()
	selector := shard.Selector{Codec: l.codec, Column: l.sampled.column}
	filter := watchd.Filter{Where: l.sampled.filter.Where, Columns: []string{l.keyColumn}}.WithShard(selector)
	selection := watchd.Tables(l.sampled.name)
	selection.Filters = map[string]watchd.Filter{l.sampled.name: filter}
	var samples []shard.Sample
	rows := 0
	for signal, err := range l.client.Watch(limited, selection, "") {
		if signal.Kind == watchd.SnapshotEnd || errors.Is(limited.Err(), context.DeadlineExceeded) {
			break
		}
		if err != nil {
			return nil, err
		}
		if signal.Kind != watchd.Row {
			continue
		}
		// Each row so far is as likely as any other to be in the sample.
		rows++
		if at := rand.IntN(rows); at < sampleKeys {
			key, err := selector.KeyOfRow(signal.Key, signal.Row)
			if err != nil {
				return nil, invalid("%s %q: %v", signal.Table, signal.Key, err)
			}
			if rows <= sampleKeys {
				at = len(samples)
				samples = append(samples, shard.Sample{})
			}
			samples[at] = shard.Sample{Key: key, Rows: 1}
		}
	}
	return quantiles(samples, firstRanges), ctx.Err()
}

// quantiles sorts samples, and gives the cuts that share their rows about evenly among at most parts.
func quantiles(samples []shard.Sample, parts uint64) (cuts []shard.Key) {
	slices.SortFunc(samples, func(a, b shard.Sample) int { return cmp.Compare(a.Key, b.Key) })
	var total, before, lastShare uint64
	for _, sample := range samples {
		total += sample.Rows
	}
	for i, sample := range samples {
		if share := before * parts / total; share > lastShare && sample.Key != samples[i-1].Key {
			cuts = append(cuts, sample.Key)
			lastShare = share
		}
		before += sample.Rows
	}
	return cuts
}

// cutsOf keeps a group's bounds, in case its last member is gone by the time that this one joins.
func cutsOf(known *handoff.Map) (cuts []shard.Key) {
	for _, r := range known.Ranges[1:] {
		cuts = append(cuts, r.Keys.Start)
	}
	return cuts
}
