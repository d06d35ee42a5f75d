package warden

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/region"
)

// A container that an audit lets through without a fence has no region to say so. Its mark is an
// empty region in a store apart, where no adapter takes it for a fence. An annotation would not do:
// a user could write it while the daemon is away.

func (w *Warden) marks() region.Store {
	store, _ := region.NewStore(filepath.Join(w.config.StateDir, "audited")) // the fencer's store has resolved this directory
	return store
}

// Spare takes on a container that has just been created without a fence, because an audit refuses
// nobody. After an error it is spared only while the audit lasts.
func (w *Warden) Spare(c fence.Container) error {
	w.Track(Container{Container: c})
	if os.Mkdir(w.config.StateDir, 0o711) == nil { // as the first region would make it, whatever the umask
		if err := os.Chmod(w.config.StateDir, 0o711); err != nil {
			return err
		}
	}
	_, err := w.marks().Create(c.Owner, nil, region.Policy{Audit: true})
	return err
}

// isAudited is also true of a container that was created in an audit which has since ended. It has
// never been shown its budget, so nothing may hold it to that.
func (w *Warden) isAudited(t *tracked) bool {
	return w.config.Mode == config.Audit || w.region(t).IsAudited() || w.marks().Region(t.Owner.ID).IsAudited()
}

func (w *Warden) unmark(id string) error { return w.marks().Remove(w.marks().Region(id)) }

// removeOrphanMarks needs the lock.
func (w *Warden) removeOrphanMarks(runtime string) error {
	marks, err := w.marks().List()
	for _, mark := range marks {
		if owner, unreadable := mark.Owner(); unreadable == nil && owner.Runtime == runtime && w.containers[owner.ID] == nil {
			err = errors.Join(err, w.unmark(owner.ID))
		}
	}
	return errors.Join(err, w.marks().RemoveScratch())
}
