package watchd_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"os"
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

func ExampleNewView() {
	ctx, client := connect()
	grants, err := watchd.NewView[watchd.Rows[Grant]](ctx, client, watchd.Tables("grants"))
	if err != nil {
		log.Fatal(err)
	}
	defer grants.Close()

	answer, err := grants.Read(ctx, watchd.Within(time.Second))
	if errors.Is(err, watchd.ErrStale) {
		fmt.Println("deny:", err)
		return
	}
	all, err := answer.Value.Scan()
	if err != nil {
		log.Fatal(err)
	}
	for grant := range all {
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
	access, err := watchd.NewView[Access](ctx, client, watchd.Tables("grants", "members"))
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

func ExampleNewClient() {
	authority, err := os.ReadFile("ca.crt")
	if err != nil {
		log.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	client, err := watchd.NewClient(watchd.Config{
		Endpoints: []string{"https://node-1:7400", "https://node-2:7400"},
		Token:     "file:/run/secrets/watchd",
		TLS:       &tls.Config{RootCAs: roots},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(client.Barrier(context.Background()))
}

func ExampleClient_Barrier() {
	ctx, client := connect()
	grants, err := watchd.NewView[watchd.Rows[Grant]](ctx, client, watchd.Tables("grants"))
	if err != nil {
		log.Fatal(err)
	}
	defer grants.Close()

	// After your transaction has committed:
	written, err := client.Barrier(ctx)
	if err != nil {
		log.Fatal(err)
	}
	if answer, err := grants.Read(ctx, watchd.AtLeast(written)); err == nil {
		fmt.Println("your write is in", answer.Version)
	}
}

func ExampleSelection() {
	ctx, client := connect()
	oneTenant := watchd.Selection{Tables: []string{"grants"}, Prefix: []string{"42"}}
	grants, err := watchd.NewView[watchd.Rows[Grant]](ctx, client, oneTenant)
	if err != nil {
		log.Fatal(err)
	}
	defer grants.Close()

	if answer, err := grants.Read(ctx, watchd.Any()); err == nil {
		_, err = answer.Value.Prefixed("43")
		fmt.Println("another tenant is unknown:", errors.Is(err, watchd.ErrNotSelected))
	}
}

func ExampleRows() {
	// A view does this with the signals of its watch. So can your tests.
	var grants watchd.Rows[Grant]
	for _, signal := range []watchd.Signal{
		{Kind: watchd.Schema, Columns: []watchd.Column{{Name: "group_name"}, {Name: "resource"}}, KeyColumns: []string{"group_name", "resource"}},
		{Kind: watchd.Row, Key: []string{"finance", "ledger"}, Row: []byte(`{"group_name":"finance","resource":"ledger"}`)},
	} {
		var err error
		if grants, err = grants.Apply(signal); err != nil {
			log.Fatal(err)
		}
	}

	ofFinance, err := grants.Prefixed("finance")
	if err != nil {
		log.Fatal(err)
	}
	for grant := range ofFinance {
		fmt.Println(grant.Resource)
	}
	_, err = grants.Get("finance", "report")
	fmt.Println(errors.Is(err, watchd.ErrNoRow))
	// Output:
	// ledger
	// true
}

func ExampleVersion_Covers() {
	written, _ := watchd.ParseVersion("1-00000000016b3748")
	held, _ := watchd.ParseVersion("1-00000000016b3800")
	afterARestore, _ := watchd.ParseVersion("2-00000000016b3800")
	fmt.Println(held.Covers(written), written.Covers(held), afterARestore.Covers(written))
	// Output: true false false
}

type User struct {
	ID    int    `json:"id"`
	Email string `json:"email"`
}

func ExampleFilter() {
	ctx, client := connect()
	selection := watchd.Tables("users")
	selection.Filters = map[string]watchd.Filter{"users": {
		Where:   []watchd.Condition{watchd.Eq("tenant_id", "42"), watchd.Null("deleted_at")},
		Columns: []string{"email"},
		Indexes: []string{"email"},
	}}
	users, err := watchd.NewView[watchd.Rows[User]](ctx, client, selection)
	if err != nil {
		log.Fatal(err)
	}
	defer users.Close()

	if answer, err := users.Read(ctx, watchd.Linearizable()); err == nil {
		fmt.Println(answer.Value.Find("email", "ann@example.com"))
	}
}

func ExampleRows_Find() {
	columns := []watchd.Column{{Name: "id", Type: "integer"}, {Name: "email", Type: "text"}, {Name: "team", Type: "integer"}}
	var users watchd.Rows[User]
	for _, signal := range []watchd.Signal{
		// A watch sets Indexes from the table's Filter.
		{Kind: watchd.Schema, Columns: columns, KeyColumns: []string{"id"}, Indexes: []string{"team"}},
		{Kind: watchd.Row, Key: []string{"2"}, Row: []byte(`{"id":2,"email":"bob@example.com","team":7}`)},
		{Kind: watchd.Row, Key: []string{"1"}, Row: []byte(`{"id":1,"email":"ann@example.com","team":7}`)},
	} {
		var err error
		if users, err = users.Apply(signal); err != nil {
			log.Fatal(err)
		}
	}

	fmt.Println(users.Find("team", "7"))
	_, err := users.Find("team", "abc")
	fmt.Println(err)
	// Output:
	// [{1 ann@example.com} {2 bob@example.com}] <nil>
	// watchd: invalid request: "abc" does not fit column "team" (integer): expected a whole number that fits in 64 bits, such as 42
}
