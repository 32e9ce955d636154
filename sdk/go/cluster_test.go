//go:build cluster

// The repository's `make test` runs this against a cluster that it has started.

package watchd_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"watchd"
)

const (
	total    = 4000
	patience = 90 * time.Second
)

type account struct{ ID, Balance int }

func setting(t *testing.T, name string) string {
	value := os.Getenv("WATCHD_TEST_" + name)
	if value == "" {
		t.Fatalf("WATCHD_TEST_%s is not set: run `make test` in the repository's root", name)
	}
	return value
}

func query(t *testing.T, statement string) (string, error) {
	psql := exec.Command(setting(t, "PSQL"), "-XAtq", "-d", setting(t, "POSTGRES"), "-c", statement)
	output, err := psql.CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

func sql(t *testing.T, statement string) string {
	t.Helper()
	output, err := query(t, statement)
	if err != nil {
		t.Errorf("%s: %s", statement, output)
	}
	return output
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > patience {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

func dropSlot(t *testing.T) {
	eventually(t, "the slot is dropped", func() bool {
		_, err := query(t, "SELECT pg_terminate_backend(active_pid), pg_sleep(0.005), pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT temporary")
		return err == nil
	})
}

func sum(rows watchd.Rows[account]) (sum int) {
	for account := range rows.All() {
		sum += account.Balance
	}
	return sum
}

// ledger follows a raw watch, and objects to any change that is repeated, skipped or torn.
type ledger struct {
	sync.Mutex
	reasons []string
	reached watchd.Version
}

func (l *ledger) follow(ctx context.Context, t *testing.T, client *watchd.Client) {
	var rows watchd.Rows[account]
	var last watchd.Signal
	for signal, err := range client.Watch(ctx, watchd.Tables("accounts"), "") {
		if err != nil {
			if ctx.Err() == nil {
				t.Error(err)
			}
			return
		}
		l.Lock()
		switch signal.Kind {
		case watchd.Resync:
			l.reasons, last = append(l.reasons, signal.Reason), watchd.Signal{}
		case watchd.Update:
			if last.Version.Covers(signal.Version) && (last.Version != signal.Version || last.Ordinal >= signal.Ordinal) {
				t.Errorf("%v came after %v", signal, last)
			}
			last = signal
		case watchd.Progress:
			if l.reached = signal.Version; sum(rows) != total {
				t.Errorf("the watch's accounts hold %d at %v", sum(rows), signal.Version)
			}
		}
		l.Unlock()
		rows, _ = rows.Apply(signal)
	}
}

func (l *ledger) reasonsThrough(t *testing.T, version watchd.Version) (reasons []string) {
	eventually(t, "the watch has caught up", func() bool {
		l.Lock()
		defer l.Unlock()
		reasons = slices.Clone(l.reasons)
		return l.reached.Covers(version)
	})
	return reasons
}

func TestViewThroughAKilledNodeAndADroppedSlot(t *testing.T) {
	endpoints := strings.Split(setting(t, "ENDPOINTS"), ",")
	client, err := watchd.NewClient(watchd.Config{Endpoints: endpoints, ReadTimeout: patience, Timeout: patience})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := watchd.NewView[watchd.Rows[account]](t.Context(), client, watchd.Tables("nothing")); !errors.Is(err, watchd.ErrTable) {
		t.Errorf("an unknown table gave %v", err)
	}
	if _, err := watchd.NewView[watchd.Rows[struct{ Owner string }]](t.Context(), client, watchd.Tables("accounts")); !errors.Is(err, watchd.ErrInvalid) {
		t.Errorf("a field with no column gave %v", err)
	}
	accounts, err := watchd.NewView[watchd.Rows[account]](t.Context(), client, watchd.Tables("accounts"))
	if err != nil {
		t.Fatal(err)
	}
	defer accounts.Close()

	ctx, stop := context.WithCancel(t.Context())
	var background sync.WaitGroup
	defer background.Wait()
	defer stop()
	repeat := func(step func()) {
		background.Add(1)
		go func() {
			defer background.Done()
			for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
				step()
			}
		}()
	}
	var raw ledger
	repeat(func() { raw.follow(ctx, t, client) })
	repeat(func() {
		from, to := 2+rand.IntN(19), 21+rand.IntN(20)
		sql(t, fmt.Sprintf("UPDATE accounts SET balance = balance + CASE id WHEN %d THEN -1 ELSE 1 END WHERE id IN (%[1]d, %d)", from, to))
	})
	for _, fresh := range []watchd.Fresh{watchd.Any(), watchd.Within(time.Second), watchd.Linearizable()} {
		var last watchd.Version
		repeat(func() {
			answer, err := accounts.Read(ctx, fresh)
			if ctx.Err() == nil && (err != nil || sum(answer.Value) != total || (last.Covers(answer.Version) && last != answer.Version)) {
				t.Errorf("after %v, a read gave %d at %v: %v", last, sum(answer.Value), answer.Version, err)
			}
			last = answer.Version
		})
	}
	// Only this changes account 1.
	readOwnWrite := func() watchd.Version {
		t.Helper()
		sql(t, "BEGIN; UPDATE accounts SET balance = balance - 1 WHERE id = 40; UPDATE accounts SET balance = balance + 1 WHERE id = 1; COMMIT")
		answer, err := accounts.Read(ctx, watchd.Linearizable())
		first, _ := answer.Value.Get("1")
		if wanted := sql(t, "SELECT balance FROM accounts WHERE id = 1"); err != nil || fmt.Sprint(first.Balance) != wanted {
			t.Fatalf("account 1 was read as %v, not %s: %v", first, wanted, err)
		}
		return answer.Version
	}
	raw.reasonsThrough(t, readOwnWrite())

	first, _ := strconv.Atoi(setting(t, "FIRST_NODE_PID"))
	if first <= 0 || syscall.Kill(first, syscall.SIGKILL) != nil {
		t.Fatal("the first node could not be killed")
	}
	old := readOwnWrite()
	if reasons := raw.reasonsThrough(t, old); !slices.Equal(reasons, []string{"initial"}) {
		t.Errorf("a killed node cost resyncs: %v", reasons)
	}

	dropSlot(t)
	if reasons := raw.reasonsThrough(t, readOwnWrite()); !slices.Contains(reasons, "slot_lost") {
		t.Errorf("a dropped slot cost only %v", reasons)
	}
	reasonFor := func(ctx context.Context, fresh watchd.Fresh) watchd.StaleReason {
		stale := new(watchd.StaleError)
		if _, err := accounts.Read(ctx, fresh); !errors.Is(err, watchd.ErrStale) || !errors.As(err, &stale) {
			t.Errorf("a read that cannot be proved gave %v", err)
		}
		return stale.Reason
	}
	if reason := reasonFor(ctx, watchd.AtLeast(old)); reason != watchd.OtherHistory {
		t.Error(reason)
	}

	now, err := client.Barrier(ctx)
	if answer, stale := accounts.Read(ctx, watchd.AtLeast(now)); err != nil || stale != nil || !answer.Version.Covers(now) {
		t.Errorf("a read at %v gave %v: %v, %v", now, answer.Version, err, stale)
	}
	stop()
	background.Wait()
	briefly := func() context.Context {
		brief, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		t.Cleanup(cancel)
		return brief
	}
	future, _ := watchd.ParseVersion(now.String()[:len(now.String())-16] + "7fffffffffffffff")
	if reason := reasonFor(briefly(), watchd.AtLeast(future)); reason != watchd.Behind {
		t.Error(reason)
	}
	walsender, _ := strconv.Atoi(sql(t, "SELECT active_pid FROM pg_replication_slots WHERE NOT temporary"))
	if walsender <= 0 || syscall.Kill(walsender, syscall.SIGSTOP) != nil {
		t.Fatal("the walsender could not be stopped")
	}
	defer syscall.Kill(walsender, syscall.SIGCONT)
	// A barrier needs no word from the stream while the log has not grown.
	sql(t, "SELECT pg_logical_emit_message(true, 'test', '')")
	if reason := reasonFor(briefly(), watchd.Linearizable()); reason != watchd.NoBarrier {
		t.Error(reason)
	}
	accounts.Close()
	if reason := reasonFor(t.Context(), watchd.Any()); reason != watchd.Closed {
		t.Error(reason)
	}
}
