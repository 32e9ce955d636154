// What the dashboard reads of /v1/status.

export interface Status {
  leader: string;
  coordinators: { address: string; role: string; heard: boolean }[];
  source: Source;
  nodes: Member[];
  tables: Table[];
  groups: Group[];
  sinks: Sink[];
  resyncs: { table: string; reason: string; count: number; seconds_ago: number }[];
}

export interface Source {
  reader: string | null;
  history: string | null;
  end: string | null;
  received: string | null;
  acknowledged: string | null;
  retained_wal_bytes: number | null;
  lag_bytes: number | null;
  histories_lost: number;
  detached: boolean;
  problem: string | null;
}

export interface Member {
  name: string;
  address: string;
  live: boolean;
  zone: string | null;
  draining: boolean;
  cut_off: boolean;
  lag_bytes: number | null;
  log_bytes: number;
  disk_problem: string | null;
  loading: { table: string; activity: string }[];
}

export interface Table {
  name: string;
  problem: string | null;
  ranges: Range[];
}

export interface Range {
  start: string[];
  epoch: number;
  owner: string | null;
  standbys: string[];
  not_ready: string[];
  moving: boolean;
  bytes: number | null;
  changes_per_second: number | null;
}

export interface Group {
  name: string;
  members: {
    address: string;
    state: string;
    ranges: number;
    bytes: number;
    load: number;
    problem: string | null;
  }[];
  ranges: {
    start: string[];
    epoch: number;
    owner: string | null;
    next: string | null;
    state: string;
    bytes: number | null;
    load: number | null;
  }[];
  handoffs: {
    start: string[];
    from: string | null;
    to: string | null;
    cause: string;
    seconds_ago: number | null;
  }[];
}

export interface Sink {
  name: string;
  tables: string[];
  active: string[];
  version: string | null;
  lag_bytes: number | null;
  lag_seconds: number | null;
  behind_horizon: boolean;
  problem: string | null;
}
