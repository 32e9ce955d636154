// Prints the reads a second from a view and from Redis. The `languages` benchmark runs it.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"watchd"
)

const (
	batch = 100
	// stride is a prime, so that the ids cover the table in no useful order.
	stride = 7919
	// writtenID is the row whose n the benchmark's writer keeps raising.
	writtenID = 1
)

type item struct {
	ID, N int
	Pad   string
}

type workload struct {
	rows   int
	length time.Duration
}

// rate reads one id at a time, and checks each n.
func (w workload) rate(read func(key string) (n int, err error)) (float64, error) {
	count := 0
	began := time.Now()
	for count == 0 || time.Since(began) < w.length {
		for range batch {
			id := 1 + count*stride%w.rows
			n, err := read(strconv.Itoa(id))
			if err != nil {
				return 0, fmt.Errorf("id %d: %w", id, err)
			}
			if n < id%1000 || (n > id%1000 && id != writtenID) {
				return 0, fmt.Errorf("id %d has n = %d", id, n)
			}
			count++
		}
	}
	return float64(count) / time.Since(began).Seconds(), nil
}

func (w workload) ofView(ctx context.Context, address string) (float64, error) {
	client, err := watchd.NewClient(watchd.Config{Endpoints: []string{"http://" + address}})
	if err != nil {
		return 0, err
	}
	view, err := watchd.NewView[watchd.Rows[item]](ctx, client, watchd.Tables("t"))
	if err != nil {
		return 0, err
	}
	defer view.Close()
	return w.rate(func(key string) (int, error) {
		answer, err := view.Read(ctx, watchd.Within(time.Second))
		if err != nil {
			return 0, err
		}
		row, err := answer.Value.Get(key)
		return row.N, err
	})
}

func (w workload) ofRedis(ctx context.Context, address string) (float64, error) {
	client := redis.NewClient(&redis.Options{Addr: address})
	defer client.Close()
	return w.rate(func(key string) (int, error) { return client.Get(ctx, key).Int() })
}

func main() {
	const usage = "the arguments are WATCHD REDIS ROWS SECONDS, and each address is HOST:PORT"
	if len(os.Args) != 5 {
		log.Fatal(usage)
	}
	rows, badRows := strconv.Atoi(os.Args[3])
	seconds, badSeconds := strconv.ParseFloat(os.Args[4], 64)
	if badRows != nil || badSeconds != nil || rows < 1 {
		log.Fatal(usage)
	}
	w := workload{rows, time.Duration(seconds * float64(time.Second))}
	view, viewErr := w.ofView(context.Background(), os.Args[1])
	peer, peerErr := w.ofRedis(context.Background(), os.Args[2])
	if err := errors.Join(viewErr, peerErr); err != nil {
		log.Fatal(err)
	}
	if err := json.NewEncoder(os.Stdout).Encode(map[string]float64{"watchd": view, "redis": peer}); err != nil {
		log.Fatal(err)
	}
}
