package group

import (
	"fmt"
	"slices"

	"watchd"
	"watchd/internal/shard"
)

// contents is the [watchd.State] of one copy: some keys' rows in each of the layout's tables.
type contents struct {
	layout *layout
	meter  *meter
	tables []tableRows
}

// Apply implements [watchd.State].
func (c contents) Apply(signal watchd.Signal) (contents, error) {
	switch signal.Kind {
	case watchd.Insert, watchd.Update, watchd.Delete:
		c.meter.work.Add(1)
	case watchd.Resync, watchd.Schema, watchd.Row, watchd.Truncate:
	default:
		return c, nil
	}
	at, isKnown := c.layout.indexOf[signal.Table]
	if !isKnown {
		return c, fmt.Errorf("%w: the node sent table %s, which was not asked for", watchd.ErrInvalid, signal.Table)
	}
	rows, err := c.tables[at].apply(signal)
	if err != nil {
		return c, err
	}
	c.tables = slices.Clone(c.tables)
	c.tables[at] = rows
	all, _ := c.bytes()
	return c, c.meter.grow(all)
}

// bytes gives the whole size, and the part of it that is in shared tables.
func (c contents) bytes() (all, shared uint64) {
	for i, rows := range c.tables {
		all += rows.Bytes()
		if c.layout.tables[i].isShared {
			shared += rows.Bytes()
		}
	}
	return all, shared
}

// middle is a shard key with some rows on each side, and about half where it can. It may be empty.
func (c contents) middle() shard.Key {
	var samples []shard.Sample
	for i, rows := range c.tables {
		if !c.layout.tables[i].isShared {
			samples = append(samples, rows.SampleShards()...)
		}
	}
	if cuts := quantiles(samples, 2); len(cuts) > 0 {
		return cuts[0]
	}
	// The last key has over half of the rows.
	if len(samples) > 0 && samples[0].Key != samples[len(samples)-1].Key {
		return samples[len(samples)-1].Key
	}
	return ""
}
