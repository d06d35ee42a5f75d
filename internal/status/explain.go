package status

import (
	"context"
	"slices"
	"time"

	"github.com/gpufence/gpufence/internal/region"
)

const mostEarlier = 5

// Life is one container, from its creation until now or its exit.
type Life struct {
	Container
	Origins region.Origins `json:"origins"`
	Exited  time.Time      `json:"exited,omitzero"`
	Kills   []Kill         `json:"kills"` // by the sweep, newest first
}

// Explanation is all that is known of one container.
type Explanation struct {
	Life
	Holders []Holder `json:"holders"`
	Cards   []Card   `json:"cards"`   // all of the machine's, as they are now
	Earlier []Life   `json:"earlier"` // containers of the same name that have exited, newest first
}

// Explain takes a name as Find does, and also knows containers that have no fence or have exited.
// One that runs comes before any that had its name.
func (r *Reader) Explain(ctx context.Context, name string) (Explanation, error) {
	now, err := r.ReadSettled(ctx)
	if err != nil {
		return Explanation{}, err
	}
	lives, err := r.lives(now)
	if err != nil {
		return Explanation{}, denied(err)
	}
	at, err := choose(lives, name)
	if err != nil {
		return Explanation{}, err
	}
	e := Explanation{Life: lives[at], Holders: []Holder{}, Cards: now.Cards, Earlier: []Life{}}
	if e.State != StateExited {
		e.Holders = r.holders(e.Container, now.readings)
	}
	for _, life := range lives[at+1:] {
		if life.State == StateExited && life.Name == e.Name && len(e.Earlier) < mostEarlier {
			e.Earlier = append(e.Earlier, life)
		}
	}
	return e, nil
}

// lives returns the running containers, then the others from the newest.
func (r *Reader) lives(now Snapshot) (lives []Life, err error) {
	for _, c := range now.Containers {
		lives = append(lives, newLife(c))
	}
	exits, err := r.store.Exits()
	for _, exit := range exits {
		lives = append(lives, lifeOf(exit, now.Cards))
	}
	for _, kill := range r.notes.kills() {
		owner := kill.Owner
		at := slices.IndexFunc(lives, func(l Life) bool { return l.ID == owner.ID && l.owner.Init == owner.Init || isHooked(l.owner, owner) })
		if at < 0 { // it had no fence, and so left no record
			at, lives = len(lives), append(lives, newLife(newContainer(owner, StateExited)))
		}
		kill.Owner = region.Owner{}
		lives[at].Kills = append(lives[at].Kills, kill)
	}
	slices.SortStableFunc(lives[len(now.Containers):], func(a, b Life) int { return b.LastSeen().Compare(a.LastSeen()) })
	return lives, err
}

// LastSeen is when a container exited or, if that was not recorded, when the sweep last killed in it.
func (l Life) LastSeen() time.Time {
	if l.Exited.IsZero() && len(l.Kills) > 0 {
		return l.Kills[0].Time
	}
	return l.Exited
}

func newLife(c Container) Life { return Life{Container: c, Origins: c.owner.Origins, Kills: []Kill{}} }

func lifeOf(exit region.Exit, cards []Card) Life {
	life := newLife(newContainer(exit.Owner, StateExited))
	if life.Exited = exit.Time; exit.Problem != "" {
		life.note(Finding{Kind: BadLedger, Text: exit.Problem})
	}
	for _, last := range exit.GPUs {
		used := region.GPUUsage{
			Limit: region.Limit{GPU: last.GPU, Memory: last.Limit, Compute: last.Compute}, Peak: last.Peak, Reclaimed: last.Reclaimed,
			Refusals: last.Refusals, CardFull: last.CardFull, LastRefused: last.LastRefused, LastCause: last.LastCause,
			GPUTime: last.GPUTime, Throttled: last.Throttled,
		}
		use := newUse(used.Limit)
		use.Ledger = newLedger(used)
		if at := slices.IndexFunc(cards, func(c Card) bool { return c.UUID == use.GPU }); at >= 0 {
			use.Index = &cards[at].Index
		}
		life.GPUs = append(life.GPUs, use)
	}
	return life
}

// choose returns the place of the life that a name stands for.
func choose(lives []Life, name string) (int, error) {
	best := 1
	for _, life := range lives {
		best = max(best, closeness(life.owner, name))
	}
	var found, all []region.Owner
	first, listed, matched := -1, map[string]bool{}, map[string]bool{}
	for at, life := range lives {
		// An exited container is a candidate only if no later one has had its name.
		runs := life.State != StateExited
		if runs || !listed[life.Name] {
			all, listed[life.Name] = append(all, life.owner), true
		}
		if closeness(life.owner, name) != best {
			continue
		}
		if first < 0 {
			first = at
		}
		if runs || lives[first].State == StateExited && !matched[life.Name] {
			found, matched[life.Name] = append(found, life.owner), true
		}
	}
	if len(found) != 1 {
		return 0, notOne(name, found, all)
	}
	return first, nil
}
