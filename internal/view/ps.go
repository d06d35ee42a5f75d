package view

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/gpufence/gpufence/internal/status"
)

const nobody = "No container is fenced."

// The columns that ps and top share.
var (
	nameColumn     = column[row]{title: "NAME", left: true, cell: func(r row) string { return status.Text(r.Name) }}
	idColumn       = column[row]{title: "ID", left: true, cell: func(r row) string { return status.Text(status.ShortID(r.ID)) }}
	gpuColumn      = column[row]{title: "GPU", spare: 1, cell: func(r row) string { return or("?", r.Index, strconv.Itoa) }}
	limitColumn    = column[row]{title: "LIMIT", cell: row.limit}
	usedColumn     = ledgerColumn("USED", 0, func(l status.Ledger) string { return short(l.Used) })
	contextColumn  = ledgerColumn("CONTEXT", 8, func(l status.Ledger) string { return short(l.Context) })
	bufferColumn   = ledgerColumn("BUFFER", 8, func(l status.Ledger) string { return short(l.Buffer) })
	managedColumn  = ledgerColumn("MANAGED", 8, func(l status.Ledger) string { return short(l.Managed) })
	nvmlColumn     = column[row]{title: "NVML", cell: func(r row) string { return or(unknown, r.NVML, short) }}
	peakColumn     = ledgerColumn("PEAK", 6, func(l status.Ledger) string { return short(l.Peak) })
	shareColumn    = column[row]{title: "SHARE", spare: 5, cell: func(r row) string { return or(unknown, r.Share, share) }}
	utilColumn     = column[row]{title: "UTIL", spare: 3, cell: row.utilization}
	refusalsColumn = ledgerColumn("REFUSED", 4, func(l status.Ledger) string { return count(l.Failures()) })
	statusColumn   = column[row]{title: "STATUS", left: true, cell: func(r row) string { return strings.Join(r.status(), ",") }}
)

func ledgerColumn(title string, spare int, cell func(status.Ledger) string) column[row] {
	return column[row]{title: title, spare: spare, cell: func(r row) string { return r.ledger(cell) }}
}

func memoryColumn(title string, spare int, figure func(status.Memory) uint64) column[status.Card] {
	return column[status.Card]{title: title, spare: spare, cell: func(c status.Card) string {
		return or(unknown, c.Memory, func(m status.Memory) string { return short(figure(m)) })
	}}
}

// cardColumns puts more columns after the first two.
func cardColumns(more ...column[status.Card]) []column[status.Card] {
	columns := []column[status.Card]{
		{title: "GPU", cell: func(c status.Card) string { return strconv.Itoa(c.Index) }},
		{title: "MODEL", left: true, spare: 5, cell: func(c status.Card) string { return status.Text(c.Name) }},
	}
	return append(append(columns, more...), []column[status.Card]{
		{title: "USABLE", cell: func(c status.Card) string { return short(c.Usable) }},
		{title: "RESERVED", spare: 1, cell: func(c status.Card) string { return short(c.Reserved) }},
		{title: "UNRESERVED", spare: 6, cell: func(c status.Card) string { return short(c.Unreserved) }},
		memoryColumn("USED", 0, func(m status.Memory) uint64 { return m.Used }),
		memoryColumn("OUTSIDE", 7, func(m status.Memory) uint64 { return m.Outside + m.Unattributed }),
		memoryColumn("FREE", 3, func(m status.Memory) uint64 { return m.Free }),
		{title: "SHARES", spare: 4, cell: func(c status.Card) string { return share(c.ReservedShare) }},
		{title: "UTIL", cell: func(c status.Card) string { return or(unknown, c.Utilization, percent) }},
	}...)
}

// problems says why figures are missing.
func problems(s status.Snapshot) (lines []string) {
	if s.Problem != "" {
		lines = append(lines, "No figures from NVML: "+status.Text(s.Problem))
	}
	for _, card := range s.Cards {
		if card.Problem != "" {
			lines = append(lines, fmt.Sprintf("No figures for GPU %d: %s", card.Index, status.Text(card.Problem)))
		}
	}
	return lines
}

// Table is what gpufence ps prints: the containers, then the cards.
func Table(s status.Snapshot) string {
	lines := []string{nobody}
	if len(s.Containers) > 0 {
		lines = table([]column[row]{
			nameColumn, idColumn, gpuColumn, limitColumn, usedColumn, contextColumn, bufferColumn, managedColumn,
			nvmlColumn, peakColumn, shareColumn, utilColumn, refusalsColumn, statusColumn,
		}, rowsOf(s.Containers))
	}
	if lines = append(lines, ""); len(s.Cards) > 0 {
		lines = append(lines, table(cardColumns(), s.Cards)...)
	}
	return strings.TrimSpace(strings.Join(append(lines, problems(s)...), "\n")) + "\n"
}
