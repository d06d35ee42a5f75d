package status

import (
	"fmt"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/gpufence/gpufence/internal/region"
)

func TestFind(t *testing.T) {
	store, _ := region.NewStore(t.TempDir() + "/state")
	if _, _, err := Find(store, "web"); !strings.Contains(fmt.Sprint(err), "none is fenced here") {
		t.Errorf("with no containers: %v", err)
	}
	long, secret := strings.Repeat("ab12", 16), "run-"+strings.Repeat("x", 26)
	for id, name := range map[string]string{long: "ml/train/main", "ab99": "ml/serve/main", "web": "ab", "w2": "web", secret: "a\x1b[2J\nb"} {
		if _, err := store.Create(region.Owner{ID: id, Name: name}, nil, region.Policy{}); err != nil {
			t.Fatal(err)
		}
	}
	for name, want := range map[string]string{
		"ml/train/main": long, "train/main": long, "train": long, "ml/train": long, "ab1": long, long: long,
		"ab": "web", "web": "web", "run-x": secret,
	} {
		if r, owner, err := Find(store, name); err != nil || owner.ID != want || r != store.Region(want) {
			t.Errorf("%q: got %q, %v; want %q", name, owner.ID, err, want)
		}
	}
	for name, want := range map[string]string{
		"main": "an ID:\n  ab99          ml/serve/main\n  ab12ab12ab12  ml/train/main",
		"trai": "\n  run-xxxxxxxx  \"a\\x1b[2J\\nb\"\n",
		"":     `no container is named ""`,
	} {
		if _, _, err := Find(store, name); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q: got %v; want %q", name, err, want)
		}
	}
}

func FuzzText(f *testing.F) {
	for _, seed := range []string{"plain", "é/学习", "a\nb", "\x1b]0;title\a", "\xff", "\u202eright", "\u009b2J", `"`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if shown := Text(text); !utf8.ValidString(shown) || strings.ContainsFunc(shown, func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Errorf("%q is shown as %q", text, shown)
		}
	})
}
