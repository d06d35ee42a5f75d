package status

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpufence/gpufence/internal/atomicfile"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
)

const (
	notesDir = "sweep"
	killsDir = "kills"
	maxKills = region.MaxExits
)

// Notes are what a daemon's sweeps leave in a state directory, where no container can see them.
type Notes struct {
	StateDir string
}

// Note is about one container that has findings.
type Note struct {
	Owner    region.Owner   `json:"owner"`
	Unfenced bool           `json:"unfenced,omitempty"`
	Asked    []region.Limit `json:"asked,omitempty"` // by an unfenced one, which has no region to say
	Findings []Finding      `json:"findings"`

	stale bool // its daemon has stopped sweeping
}

// lasting returns the findings that still hold. Without a sweep, only one kind is sure to.
func (n Note) lasting() []Finding {
	return slices.DeleteFunc(slices.Clone(n.Findings), func(f Finding) bool { return n.stale && f.Kind != Unfenced })
}

type sweepNotes struct {
	Until      time.Time `json:"until"`
	Containers []Note    `json:"containers"`
}

// Kill is a process that the sweep killed.
type Kill struct {
	Owner region.Owner `json:"owner,omitzero"`
	Time  time.Time    `json:"time"`
	GPU   gpu.UUID     `json:"gpu"`
	PID   int          `json:"pid"`
	Held  uint64       `json:"heldBytes"`  // by the process
	Total uint64       `json:"totalBytes"` // by its container
	Limit uint64       `json:"limitBytes"`
}

// Leave replaces the notes of one runtime's daemon by some that hold until a time.
func (n Notes) Leave(runtime string, notes []Note, until time.Time) error {
	name := fmt.Sprintf("%x.json", sha256.Sum256([]byte(runtime)))
	if len(notes) > 0 {
		return n.write(notesDir, name, sweepNotes{until, notes})
	}
	if err := os.Remove(filepath.Join(n.StateDir, notesDir, name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Record keeps a kill, which outlasts its container.
func (n Notes) Record(kill Kill) error {
	// The names sort by time.
	if err := n.write(killsDir, fmt.Sprintf("%020d-%d.json", kill.Time.UnixNano(), kill.PID), kill); err != nil {
		return err
	}
	paths := n.list(killsDir)
	for _, path := range paths[:max(0, len(paths)-maxKills)] {
		_ = os.Remove(path) // another daemon may have been quicker
	}
	return nil
}

// current returns the notes by ID. A sweeping daemon's come before those that a dead one left.
func (n Notes) current(now time.Time) map[string]Note {
	notes := map[string]Note{}
	for _, sweep := range readAll[sweepNotes](n.list(notesDir)) {
		for _, note := range sweep.Containers {
			note.stale = now.After(sweep.Until)
			if _, known := notes[note.Owner.ID]; !known || !note.stale {
				notes[note.Owner.ID] = note
			}
		}
	}
	return notes
}

// kills returns the newest first.
func (n Notes) kills() []Kill {
	kills := readAll[Kill](n.list(killsDir))
	slices.Reverse(kills)
	return kills
}

func (n Notes) write(dir, name string, value any) error {
	if err := region.MakePrivate(n.StateDir); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Join(n.StateDir, dir), 0o700); err != nil {
		return err
	}
	return atomicfile.WriteJSON(filepath.Join(n.StateDir, dir, name), value)
}

func (n Notes) list(dir string) (paths []string) {
	entries, _ := os.ReadDir(filepath.Join(n.StateDir, dir)) // no daemon may ever have run
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), ".json") {
			paths = append(paths, filepath.Join(n.StateDir, dir, entry.Name()))
		}
	}
	return paths
}

func readAll[T any](paths []string) (values []T) {
	for _, path := range paths {
		var value T
		if content, err := os.ReadFile(path); err == nil && json.Unmarshal(content, &value) == nil { // it may have just been removed
			values = append(values, value)
		}
	}
	return values
}
