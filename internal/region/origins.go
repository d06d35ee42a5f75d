package region

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/gpufence/gpufence/internal/rawfile"
	"github.com/gpufence/gpufence/internal/request"
)

// OriginsFile tells a fence's own processes where their limits came from. Only gpufence status reads it.
const OriginsFile = "origins"

// WriteOrigins writes over the file, since a container that has it mounted would not see another in its place.
// Spaces fill the rest of its page, so the file neither shrinks under a reader nor needs more room later.
func (r Region) WriteOrigins(origins request.Origins) error {
	content, err := json.Marshal(origins.Shortened())
	if err != nil {
		return err
	}
	padding := bytes.Repeat([]byte(" "), pageSize-len(content)%pageSize)
	return writeFile(r.Path(OriginsFile), 0, append(content, padding...), 0o644)
}

// Origins reads what WriteOrigins wrote last. The first release's regions have none.
func (r Region) Origins() (origins request.Origins, err error) {
	content, err := rawfile.Read(r.Path(OriginsFile))
	if err != nil {
		return origins, err
	}
	if err := json.NewDecoder(bytes.NewReader(content)).Decode(&origins); err != nil {
		return request.Origins{}, fmt.Errorf("read %q: %w", r.Path(OriginsFile), err)
	}
	return origins, nil
}
