// Package status says who is using the GPUs, from the state directory and NVML. It needs no daemon.
package status

import (
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/gpufence/gpufence/internal/region"
)

const (
	shortID        = 12
	mostCandidates = 20
)

// Find returns the fenced container that a user means by a name, a part of one, or the start of an
// ID. The error lists the candidates.
func Find(store region.Store, name string) (region.Region, region.Owner, error) {
	regions, err := store.List()
	if err != nil {
		return region.Region{}, region.Owner{}, denied(err)
	}
	var owners []region.Owner
	for _, r := range regions {
		if owner, err := r.Owner(); err == nil { // it may have just been released
			owners = append(owners, owner)
		}
	}
	found := closest(owners, name)
	if len(found) != 1 {
		return region.Region{}, region.Owner{}, notOne(name, found, owners)
	}
	return store.Region(found[0].ID), found[0], nil
}

// closeness is 0 for a container that a name cannot mean, and higher the more exactly it does.
func closeness(owner region.Owner, name string) int {
	switch {
	case name == "":
		return 0
	case owner.ID == name:
		return 4
	case owner.Name == name:
		return 3
	case strings.Contains("/"+owner.Name+"/", "/"+name+"/"): // a pod, or pod/container
		return 2
	case strings.HasPrefix(owner.ID, name):
		return 1
	}
	return 0
}

func closest(owners []region.Owner, name string) (found []region.Owner) {
	best := 1
	for _, owner := range owners {
		if c := closeness(owner, name); c > best {
			best, found = c, []region.Owner{owner}
		} else if c == best {
			found = append(found, owner)
		}
	}
	return found
}

func notOne(name string, found, all []region.Owner) error {
	switch {
	case len(found) > 1:
		return fmt.Errorf("%q could be any of these; give a whole name or an ID:%s", name, candidates(found))
	case len(all) == 0:
		return fmt.Errorf("no container is named %q, and none is fenced here; run this as the user who started it, with the same stateDir", name)
	}
	return fmt.Errorf("no container is named %q; give one of these names or IDs:%s", name, candidates(all))
}

func candidates(owners []region.Owner) string {
	owners = slices.SortedFunc(slices.Values(owners), byName)
	var list strings.Builder
	for _, owner := range owners[:min(len(owners), mostCandidates)] {
		fmt.Fprintf(&list, "\n  %-*s  %s", shortID, Text(ShortID(owner.ID)), Text(owner.Name))
	}
	if more := len(owners) - mostCandidates; more > 0 {
		fmt.Fprintf(&list, "\n  and %d more; see gpufence ps", more)
	}
	return list.String()
}

func byName(a, b region.Owner) int {
	if a.Name != b.Name {
		return strings.Compare(a.Name, b.Name)
	}
	return strings.Compare(a.ID, b.ID)
}

var randomID = regexp.MustCompile(`^(?:[0-9a-f]{32}|run-[a-z2-7]{26}$)`)

// ShortID cuts an ID that is random, and leaves one that somebody chose. The whole ID of a command
// is a secret.
func ShortID(id string) string {
	if randomID.MatchString(id) {
		return id[:shortID]
	}
	return id
}

// Text makes what a user wrote safe for one line of a terminal, by quoting it if need be.
func Text(text string) string {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}

func denied(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run this as the owner of the state directory, which is usually root", err)
	}
	return err
}
