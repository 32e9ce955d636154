package watchd

import (
	"encoding/hex"
	"encoding/json"
	"math"
	"net/url"
	"slices"
	"strings"

	"watchd/internal/shard"
	"watchd/internal/sqltext"
)

// sampleRows is about how many rows a sample has.
const sampleRows = 64

// WithShard is for package watchd/group. It keeps only the rows that selector picks.
func (f Filter) WithShard(selector shard.Selector) Filter {
	f.selector = &selector
	return f
}

// UnderShard is for package watchd/group. It narrows the rows of a [Filter.WithShard] to one shard key.
func (r Rows[T]) UnderShard(key shard.Key) Rows[T] {
	r.scope = key
	return r
}

// SampleShards is for package watchd/group. It gives the shard keys of a fair sample of the rows.
func (r Rows[T]) SampleShards() []shard.Sample {
	stride := uint64(max(r.count/sampleRows, 1))
	var samples []shard.Sample
	r.ordered.walkAbove(math.MaxUint64-math.MaxUint64/stride, func(row *entry[T]) {
		samples = append(samples, shard.Sample{Key: row.shard, Rows: stride})
	})
	return samples
}

// addShardTo takes the table's name from sqltext.QuoteTable.
func (f Filter) addShardTo(query url.Values, table string) {
	s := f.selector
	// A node's index finds a value. But beside another condition on its column, that would be an alternative.
	isOnColumn := func(condition Condition) bool { return condition.column == s.Column }
	if s.Column != "" && s.Only != nil && !slices.ContainsFunc(f.Where, isOnColumn) {
		query.Add("where", table+"."+sqltext.Quote(s.Column)+"="+s.Only[0])
		return
	}
	parameter, _ := json.Marshal(struct {
		Table  string      `json:"table"`
		Column string      `json:"column,omitempty"`
		Kinds  shard.Codec `json:"kinds"`
		Start  string      `json:"start"`
		End    string      `json:"end,omitempty"`
	}{table, s.Column, s.Codec, hex.EncodeToString([]byte(s.Range.Start)), hex.EncodeToString([]byte(s.Range.End))})
	query.Add("shard", string(parameter))
}

// shardCovers reports whether any row under prefix may have the shard key to which the rows are
// narrowed, and whether every such row must have it.
func (r Rows[T]) shardCovers(prefix []string) (some, all bool) {
	s := r.selector
	if s == nil {
		return true, true
	}
	if s.Column != "" {
		at := slices.Index(r.keyColumns, s.Column)
		if at < 0 || at >= len(prefix) {
			return true, false
		}
		prefix = prefix[at:]
	}
	given := min(len(prefix), len(s.Codec))
	leading, err := s.Codec[:given].Encode(prefix[:given])
	some = err == nil && strings.HasPrefix(string(r.scope), string(leading))
	return some, some && given == len(s.Codec)
}
