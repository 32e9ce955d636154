package watchd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/url"
	"time"
)

// Selection is some tables, and which keys of each. A bound is the text of leading key columns.
type Selection struct {
	// Tables are spelled as in SQL.
	Tables []string
	// From is inclusive, and To exclusive.
	From, To []string
	// Prefix keeps only the keys whose leading columns have these values.
	Prefix []string
	// Text gives each value as PostgreSQL's text, not as a typed JSON value.
	Text bool
}

// Tables selects all of each.
func Tables(names ...string) Selection { return Selection{Tables: names} }

func (s Selection) query(after Cursor) url.Values {
	query := url.Values{"table": s.Tables, "text": {fmt.Sprint(s.Text)}}
	for name, bound := range map[string][]string{"from": s.From, "to": s.To, "prefix": s.Prefix} {
		if len(bound) > 0 {
			array, _ := json.Marshal(bound)
			query.Set(name, string(array))
		}
	}
	if after != "" {
		query.Set("after", string(after))
	}
	return query
}

// Watch gives the changes to selection strictly after a cursor, or from a snapshot if that is empty.
// A consumer that applies the signals in order holds, at each [Progress], exactly what the source
// held at that version. It connects again by itself, and no change is repeated or skipped.
//
// An [ErrUnavailable] comes after each [Config.Timeout] with no headway, and the loop may go on
// after it. Any other error is the last item.
func (c *Client) Watch(ctx context.Context, selection Selection, after Cursor) iter.Seq2[Signal, error] {
	return func(yield func(Signal, error) bool) {
		headway := time.Now()
		for signal, err := range c.attempts(ctx, selection, after) {
			if errors.Is(err, ErrUnavailable) && time.Since(headway) < c.config.Timeout {
				continue
			}
			if !yield(signal, err) {
				return
			}
			headway = time.Now()
		}
	}
}

var errStopped = errors.New("the consumer has stopped")

// attempts is Watch with the failure of every attempt.
func (c *Client) attempts(ctx context.Context, selection Selection, after Cursor) iter.Seq2[Signal, error] {
	return func(yield func(Signal, error) bool) {
		place := place{cursor: after, changes: map[string]Signal{}}
		var retries backoff
		pass := func(signal Signal) bool {
			if !place.advance(signal) {
				return true
			}
			if signal.Kind == Progress {
				retries = backoff{}
			}
			signal.selection = &selection
			return yield(signal, nil)
		}
		for isStopped := false; ; {
			err := c.call(ctx, "/v1/watch", selection.query(place.cursor), func(body io.Reader) error {
				err := readLines(body, pass)
				isStopped = err == errStopped
				return err
			})
			if isStopped || !yield(Signal{}, err) || !errors.Is(err, ErrUnavailable) {
				return
			}
			if err := retries.wait(ctx); err != nil {
				yield(Signal{}, err)
				return
			}
		}
	}
}

// readLines never returns nil: a watch has no end.
func readLines(body io.Reader, pass func(Signal) bool) error {
	for lines := json.NewDecoder(body); ; {
		var line struct {
			Signal
			Error *refusal `json:"error"`
		}
		switch err := lines.Decode(&line); {
		case err != nil:
			return fmt.Errorf("%w: the stream broke: %v", ErrUnavailable, err)
		case line.Error != nil:
			return line.Error.err()
		case line.Kind != "heartbeat" && !pass(line.Signal):
			return errStopped
		}
	}
}

// place is what the consumer has been given. A new connection sends again what came after the cursor.
type place struct {
	// cursor is empty if only snapshots can go on from here.
	cursor Cursor
	// changes has the position of each table's last change since its last resync.
	changes map[string]Signal
	// reached is the newest version of which the consumer has seen anything.
	reached Version
	// isComplete says that the last signal was a progress.
	isComplete bool
}

// advance reports whether signal is new to the consumer.
func (p *place) advance(signal Signal) bool {
	switch signal.Kind {
	case Resync:
		// The consumer drops its copy now, and another node might go on from the cursor with no resync.
		p.cursor = ""
		delete(p.changes, signal.Table)
	case Insert, Update, Delete, Truncate:
		last := p.changes[signal.Table]
		if signal.Version.precedes(last.Version) || (signal.Version == last.Version && signal.Ordinal <= last.Ordinal) {
			return false
		}
		p.changes[signal.Table] = Signal{Version: signal.Version, Ordinal: signal.Ordinal}
		if !signal.Version.precedes(p.reached) {
			p.reached = signal.Version
		}
	case Progress:
		if signal.Version.precedes(p.reached) || (p.isComplete && signal.Version == p.reached) {
			return false
		}
		p.cursor, p.reached = signal.Cursor, signal.Version
	}
	p.isComplete = signal.Kind == Progress
	return true
}
