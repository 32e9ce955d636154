//! What the coordinators and the status page both say of a sink.

/// A sink's error can quote a row, so callers that may not read every table get this in its place.
pub const HIDDEN_SINK_ERROR: &str =
    "an error that may quote rows: see the sink's log, or use a token that reads every table";
