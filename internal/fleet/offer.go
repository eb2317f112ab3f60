package fleet

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/xdplimit/xdplimit/internal/wake"
)

const (
	// newsLength is about how many changes a node can miss, and still not have to read every record.
	newsLength = 50_000
	// upkeepInterval is how often records are pruned, and those that Redis did not take are offered again.
	upkeepInterval = 10 * time.Second
)

// offer sends Redis the records that it lacks.
func (n *Node) offer(ctx context.Context) {
	upkeep := time.NewTicker(upkeepInterval)
	defer upkeep.Stop()
	for {
		stillRefused := n.refused.Load()
		select {
		case <-ctx.Done():
			return
		case <-upkeep.C:
			n.tidy()
			n.resend()
			stillRefused = 0
		case <-n.sendable:
		}
		if n.breaker.isOpen() {
			continue
		}
		refused, err := n.offerUnsent(ctx)
		n.refused.Store(stillRefused + int64(refused))
		n.breaker.report(ctx, offering, err)
		if err != nil && wake.Pause(retryDelay(), ctx.Done()) {
			n.resend()
		}
	}
}

func (n *Node) offerUnsent(ctx context.Context) (refused int, err error) {
	keys := []string{n.key("bans"), n.key("news"), n.key("keep:tag"), n.key("keep:rule")}
	for {
		batch := n.takeUnsent(batchSize)
		if len(batch) == 0 {
			return refused, nil
		}
		args := []string{strconv.Itoa(n.cfg.Bans), strconv.Itoa(newsLength)}
		for _, r := range batch {
			name, value := encode(r)
			args = append(args, name, value)
		}
		noRoom, err := n.run(ctx, offerScript, keys, args).Int()
		if err != nil {
			return refused, fmt.Errorf("send bans: %w", err)
		}
		refused += noRoom
	}
}
