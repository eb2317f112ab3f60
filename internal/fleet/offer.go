package fleet

import (
	"context"
	"fmt"
	"strconv"
	"time"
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
		select {
		case <-ctx.Done():
			return
		case <-upkeep.C:
			n.tidy()
			n.resend()
			continue
		case <-n.sendable:
		}
		if n.breaker.isOpen() {
			continue
		}
		refused, err := n.offerUnsent(ctx)
		if err != nil {
			n.breaker.report(ctx, offering, err)
			pause(ctx, retryDelay())
			n.resend()
			continue
		}
		if refused > 0 {
			err = fmt.Errorf("the fleet has no room for %d bans, which hold on this node alone; raise capacity.bans", refused)
		}
		n.breaker.report(ctx, offering, err)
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
