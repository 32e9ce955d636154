import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import java.util.Properties;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.source.SourceRecord;

/**
 * Reads the benchmark's table with Debezium's embedded engine, and its default settings.
 *
 * <p>The arguments are the port, the slot and the last id. It prints "streaming" at id 0, and the
 * tally of the later rows at the last id.
 */
public final class Drain {
  private final long lastId;
  private long rows;
  private long sum;

  private Drain(long lastId) {
    this.lastId = lastId;
  }

  private void add(ChangeEvent<SourceRecord, SourceRecord> event) {
    // watchd's own messages in the log come under another topic.
    if (!event.value().topic().equals("peer.public.t")) {
      return;
    }
    Struct row = ((Struct) event.value().value()).getStruct("after");
    long id = row.getInt64("id");
    if (id == 0) {
      System.out.println("streaming");
      return;
    }
    String pad = row.getString("pad");
    rows += 1;
    sum += id + row.getInt32("n") + Long.parseLong(pad, 0, 7, 16) + pad.length();
    if (id == lastId) {
      System.out.println("tally " + rows + " " + sum + " end");
    }
  }

  public static void main(String[] arguments) {
    Properties settings = new Properties();
    settings.put("name", "peer");
    settings.put("topic.prefix", "peer");
    settings.put("connector.class", "io.debezium.connector.postgresql.PostgresConnector");
    settings.put("offset.storage", "org.apache.kafka.connect.storage.MemoryOffsetBackingStore");
    settings.put("database.hostname", "127.0.0.1");
    settings.put("database.port", arguments[0]);
    settings.put("database.user", "postgres");
    settings.put("database.dbname", "postgres");
    settings.put("plugin.name", "pgoutput");
    settings.put("publication.name", "watchd");
    settings.put("slot.name", arguments[1]);
    settings.put("snapshot.mode", "no_data");
    Drain drain = new Drain(Long.parseLong(arguments[2]));
    DebeziumEngine.create(Connect.class)
        .using(settings)
        .using((boolean success, String message, Throwable error) -> System.out.println(message))
        .notifying(drain::add)
        .build()
        .run();
  }
}
