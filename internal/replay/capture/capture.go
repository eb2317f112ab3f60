// Package capture reads a packet capture in one pass and in constant memory. Whatever the file's format, it gives
// Ethernet frames that have a direction, on a clock that never steps back.
package capture

import (
	"errors"
	"io"
	"iter"
	"slices"
	"time"

	"go4.org/netipx"
)

// Packets are read a window ahead, so that the host's addresses are known before the first is judged.
const (
	windowPackets = 1 << 15
	windowBytes   = 4 << 20
)

const (
	maxHead = 4096 // of a frame; more than the datapath looks at

	// maxLength is twice what the kernel can merge. A record that claims more is charged this.
	maxLength = 1 << 20

	// fullFrame is the longest that a link of the usual MTU carries, with two VLAN tags.
	fullFrame = 1522

	// maxTime is within the 18 years that the datapath's tables can count.
	maxTime = 15 * 365 * 24 * time.Hour
)

// Options say how a capture is to be understood.
type Options struct {
	// Hosts holds the host's addresses. If it is nil, they are taken from the capture.
	Hosts *netipx.IPSet
	// MaxGap is a silence after which nothing is remembered. Longer ones are shortened to it.
	MaxGap time.Duration
}

// Reader reads one capture.
type Reader struct {
	file           *file
	clock          clock
	hosts          hosts
	filling, other window
	end            error // why there is no further window

	packets, outgoing                 uint64
	headless, merged, local, unhosted uint64 // packets that deserve a warning
}

type window struct {
	packets []Packet
	heads   []byte // of the packets
}

func (w *window) reset() {
	w.packets, w.heads = slices.Grow(w.packets[:0], windowPackets), slices.Grow(w.heads[:0], windowBytes)
}

func (w *window) isFull() bool {
	return len(w.packets) == windowPackets || len(w.heads)+maxHead > windowBytes
}

// NewReader starts to read pcap or pcapng, plain or gzipped. It fails for a stream that is no such capture, or whose
// first packet has a link type that it does not know.
func NewReader(input io.Reader, options Options) (*Reader, error) {
	f, err := openFile(input)
	if err != nil {
		return nil, err
	}
	r := &Reader{
		file: f, clock: clock{maxGap: options.MaxGap},
		hosts: hosts{given: options.Hosts, marked: addressSet{}, inferred: addressSet{}},
	}
	r.filling.reset()
	if first, err := f.next(); err != nil {
		r.end = err
	} else if err := r.add(first); err != nil {
		return nil, err
	}
	return r, nil
}

// Windows yields the packets many at a time. Each window lasts until the one after the next is asked for, so that it
// can be worked on while the next is read. Summary then says whether the capture ended early.
func (r *Reader) Windows() iter.Seq[[]Packet] {
	return func(yield func([]Packet) bool) {
		for r.fill(); len(r.filling.packets) > 0; r.fill() {
			packets := r.filling.packets
			r.hosts.direct(packets)
			for i := range packets {
				packets[i].hashFlow()
				r.count(&packets[i])
			}
			if !yield(packets) {
				return
			}
			r.filling, r.other = r.other, r.filling
			r.filling.reset()
		}
	}
}

// Packets is Windows for a caller that takes one packet at a time.
func (r *Reader) Packets() iter.Seq[*Packet] {
	return func(yield func(*Packet) bool) {
		for packets := range r.Windows() {
			for i := range packets {
				if !yield(&packets[i]) {
					return
				}
			}
		}
	}
}

func (r *Reader) fill() {
	for r.end == nil && !r.filling.isFull() {
		var rec record
		if rec, r.end = r.file.next(); r.end == nil {
			r.end = r.add(rec)
		}
	}
}

func (r *Reader) add(rec record) error {
	header, err := rec.toEthernet()
	if err != nil {
		return err
	}
	now := r.clock.advance(rec.stamp)
	if now > maxTime {
		return errors.New("its timestamps run on for over 15 years")
	}
	w := &r.filling
	start := len(w.heads)
	w.heads = append(append(w.heads, header[:]...), rec.data[:min(len(rec.data), maxHead-ethernetLength)]...)
	p := Packet{Time: now, Length: min(rec.length, maxLength), head: w.heads[start:], direction: rec.direction}
	if !p.parse() && ethernetLength+len(rec.data) < rec.length {
		r.headless++
	}
	w.heads, w.packets = w.heads[:start+len(p.head)], append(w.packets, p)
	return nil
}

func (r *Reader) count(p *Packet) {
	r.packets++
	if p.Outgoing {
		r.outgoing++
		return
	}
	if p.Length > fullFrame {
		r.merged++
	}
	if p.IP && (p.Source.IsLoopback() || p.Source == p.Destination) {
		r.local++
	}
	if r.hosts.given != nil && p.isUnicast() && !r.hosts.has(p.Destination) {
		r.unhosted++
	}
}
