package install

import (
	"bytes"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	"github.com/gpufence/gpufence/internal/tomledit"
)

// Releases of containerd, as 100 times the major number plus the minor.
const (
	hasNRI       = 107
	onByDefault  = 200 // NRI and CDI
	mergesTables = 202 // before it, an import may replace a plugin's whole table
	alwaysCDI    = 204
)

var (
	firstToRead    = map[int64]int{3: onByDefault, 4: mergesTables} // at the earliest, by version
	releasePattern = regexp.MustCompile(`\sv?(\d{1,2})\.(\d{1,2})\.`)
)

// identify finds out the release and the configuration's version.
func (c *containerd) identify() (err error) {
	if c.version, err = c.found.version(); err != nil {
		return err
	}
	if c.binary, err = c.findBinary(); err != nil {
		return err
	}
	c.unstated = c.version == 0
	if c.unstated && c.binary == nil { // drop-ins that wait to be imported are the only clue
		paths, _ := c.root.glob(globEscaper.Replace(filepath.Dir(c.RuntimeConfig)) + "/conf.d/*.toml")
		waiting, _ := c.root.load(slices.DeleteFunc(paths, c.owns)...)
		c.version, _ = waiting.version()
	}
	c.release = max(hasNRI, firstToRead[c.version])
	for _, l := range c.found {
		version, _ := versionKey.In(l.values).(int64)
		c.release = max(c.release, firstToRead[version])
	}
	if c.binary != nil {
		numbers := releasePattern.FindStringSubmatch(c.binary.version)
		if numbers == nil {
			return fmt.Errorf("%q gives its version as %q; name containerd itself with --binary", c.binary.path, c.binary.version)
		}
		major, _ := strconv.Atoi(numbers[1])
		minor, _ := strconv.Atoi(numbers[2])
		if c.release = 100*major + minor; c.release < hasNRI {
			return fmt.Errorf("containerd %d.%d has neither NRI nor CDI; upgrade to 1.7 or later", major, minor)
		}
	}
	for _, l := range c.found {
		if bytes.HasPrefix(l.content, []byte(tomledit.BOM)) && (c.binary == nil || c.release >= onByDefault) {
			return fmt.Errorf("%q, line 1: the file starts with a byte-order mark, which containerd 2 cannot read; save it as UTF-8 without one", l.name)
		}
	}
	if c.binary != nil {
		if c.dumped, err = c.binary.dump(c.found); err != nil {
			return fmt.Errorf("containerd rejects %q as it is: %w", c.found[0].name, err)
		}
	}
	if c.unstated && c.binary != nil {
		c.version, _ = versionKey.In(c.dumped).(int64)
	}
	if c.unstated && (c.version < 2 || len(c.found[0].values) > 0) {
		c.version = 2 // all releases read it, and it differs from version 1 only in plugins' names
	}
	return nil
}
