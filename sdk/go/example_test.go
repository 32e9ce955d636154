package watchd_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"watchd"
)

type Grant struct {
	Group    string `json:"group_name"`
	Resource string `json:"resource"`
}

type Member struct {
	Group string `json:"group_name"`
}

func connect() (context.Context, *watchd.Client) {
	client, err := watchd.NewClient(watchd.Config{Endpoints: []string{"http://localhost:7400"}})
	if err != nil {
		log.Fatal(err)
	}
	return context.Background(), client
}

func ExampleProject() {
	ctx, client := connect()
	grants, err := watchd.Project[watchd.Rows[Grant]](ctx, client, watchd.Tables("grants"))
	if err != nil {
		log.Fatal(err)
	}
	defer grants.Close()

	answer, err := grants.Read(ctx, watchd.Within(time.Second))
	if errors.Is(err, watchd.ErrStale) {
		fmt.Println("deny:", err)
		return
	}
	for grant := range answer.Value.All() {
		fmt.Println(grant.Group, "may open", grant.Resource, "as of", answer.Version)
	}
}

// Access holds two tables at one version.
type Access struct {
	Grants  watchd.Rows[Grant]
	Members watchd.Rows[Member]
}

func (a Access) Apply(signal watchd.Signal) (_ Access, err error) {
	switch signal.Table {
	case "public.grants":
		a.Grants, err = a.Grants.Apply(signal)
	case "public.members":
		a.Members, err = a.Members.Apply(signal)
	}
	return a, err
}

func ExampleState() {
	ctx, client := connect()
	access, err := watchd.Project[Access](ctx, client, watchd.Tables("grants", "members"))
	if err != nil {
		log.Fatal(err)
	}
	defer access.Close()

	_, err = access.Read(ctx, watchd.Linearizable())
	if stale := new(watchd.StaleError); errors.As(err, &stale) {
		fmt.Println(stale.Reason, "and the copy is at", stale.Held)
	}
}

func ExampleClient_Watch() {
	ctx, client := connect()
	for signal, err := range client.Watch(ctx, watchd.Tables("grants"), "") {
		switch {
		case err != nil:
			log.Print(err)
		case signal.Kind == watchd.Progress:
			fmt.Println("commit, and keep", signal.Cursor)
		default:
			fmt.Println("stage", signal.Kind, signal.Key, string(signal.Row))
		}
	}
}
