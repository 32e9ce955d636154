package handoff

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"watchd/group/internal/clock"
)

// The scripts are those of the Rust member, and scripts.rs beside them describes their steps. The
// coordinator's lines are taken as given here, and every other line must come out the same.
const (
	scripts     = "../../../../../proto/src/handoff/testdata/*"
	stepWidth   = 16
	leaseLength = 3 * time.Second
)

var (
	sessions        = map[string]uint64{"a": 1, "b": 2}
	coordinatorLine = regexp.MustCompile(`^epoch (\d+): owner (\w+)( \(releasing\))?(?:, next (\w+)( \(prepared\))?)?, floor (\w+)$`)
)

type member struct {
	lease     Lease
	ownership Ownership
	loaded    *Version
	state     State
}

type script struct {
	*testing.T
	ownership Ownership
	now       clock.Moment
	members   map[string]*member
}

func (s *script) number(text string) uint64 {
	number, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		s.Fatal(err)
	}
	return number
}

func (s *script) version(text string) Version {
	if history, lsn, hasHistory := strings.Cut(text, ":"); hasHistory {
		return Version{s.number(history), s.number(lsn)}
	}
	return Version{1, s.number(text)}
}

func (s *script) step(words []string, expected string) string {
	switch words[0] {
	case "read":
		return s.answers()
	case "wait":
		s.now += time.Duration(s.number(words[1])) * time.Second
		return fmt.Sprint("the time is ", s.now)
	case "move", "expire":
		return s.coordinate(expected)
	}
	m := s.members[words[0]]
	switch words[1] {
	case "report", "resend":
		return s.coordinate(expected)
	case "renew":
		m.lease.Extend(s.now, leaseLength)
		return fmt.Sprintf("its lease has %v left", m.lease.Remaining(s.now))
	case "receive":
		m.ownership = s.ownership
	case "load":
		loaded := s.version(words[2])
		m.loaded = &loaded
	case "barrier":
		m.state.RecordBarrier(m.ownership.Epoch, s.version(words[2]))
	default:
		s.Fatalf("unknown step: %q", words)
	}
	return words[0] + " " + m.decide(sessions[words[0]])
}

func (s *script) coordinate(line string) string {
	parts := coordinatorLine.FindStringSubmatch(line)
	if parts == nil {
		s.Fatalf("%q is not a range's ownership", line)
	}
	s.ownership = Ownership{
		Epoch:       s.number(parts[1]),
		Owner:       sessions[parts[2]],
		IsReleasing: parts[3] != "",
		Next:        sessions[parts[4]],
		IsPrepared:  parts[5] != "",
		HasFloor:    parts[6] != "unknown",
	}
	if s.ownership.HasFloor {
		s.ownership.Floor = s.version(parts[6])
	}
	return line
}

func (m *member) decide(me uint64) string {
	switch action := m.state.Decide(me, &m.ownership, m.loaded).(type) {
	case Prepare:
		return "is prepared"
	case Barrier:
		return fmt.Sprint("needs a barrier for epoch ", action.Epoch)
	case Release:
		if action.Served == nil {
			return fmt.Sprintf("releases epoch %d, having served nothing", action.Epoch)
		}
		return fmt.Sprintf("releases epoch %d, having served through %d", action.Epoch, action.Served.LSN)
	}
	if m.state.Serving() != 0 {
		return fmt.Sprint("has reached the floor of epoch ", m.state.Serving())
	}
	return "waits"
}

func (s *script) answers() string {
	var answers []string
	for _, name := range []string{"a", "b"} {
		if m := s.members[name]; m.ownership.MayServe(sessions[name], m.state.Serving(), &m.lease, s.now) {
			answers = append(answers, fmt.Sprintf("%s answers at %d under epoch %d", name, m.loaded.LSN, m.ownership.Epoch))
		}
	}
	if answers == nil {
		return "nobody answers"
	}
	return strings.Join(answers, ", and ")
}

func TestHandoffsGoAsTheirScriptsSay(t *testing.T) {
	paths, _ := filepath.Glob(scripts)
	if len(paths) == 0 {
		t.Fatalf("there is no script in %s", scripts)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			text, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			s := script{T: t, members: map[string]*member{"a": {}, "b": {}}}
			for _, m := range s.members {
				m.lease.Extend(0, leaseLength)
			}
			// A case's output repeats each of its steps.
			isOutput, steps := false, 0
			for i, line := range strings.Split(string(text), "\n") {
				if line == "----" || line == "" {
					isOutput = line != ""
				} else if isOutput {
					steps++
					if got := s.step(strings.Fields(line[:stepWidth]), line[stepWidth:]); got != line[stepWidth:] {
						t.Fatalf("line %d is %q, and it came to %q", i+1, line, got)
					}
				}
			}
			if steps == 0 {
				t.Error("it has no steps")
			}
		})
	}
}
