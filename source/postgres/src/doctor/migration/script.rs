//! Cuts a file into statements as psql would, and parses each.

use pg_query::NodeEnum;
use pg_query::protobuf::{ScanToken, Token};

use super::verdict::{Cost, Effect};

/// The psql commands that run no SQL, and change neither which is run nor where.
const INERT_COMMANDS: &[&str] =
    &["set", "unset", "echo", "qecho", "warn", "timing", "pset", "x", "restrict", "unrestrict"];

/// The comment that Django's `sqlmigrate` prints in place of Python code.
const DJANGO_PYTHON: &str = "CANNOT BE WRITTEN AS SQL";

pub struct Statement {
    pub line: usize,
    pub text: String,
    pub parsed: Result<NodeEnum, Effect>,
}

#[derive(Default)]
struct Splitter {
    statements: Vec<Statement>,
    /// What has been read since the last statement.
    pending: String,
    lines_before_pending: usize,
    /// The rows of a `COPY ... FROM STDIN` are being read.
    in_rows: bool,
}

pub fn statements(file: &str) -> Vec<Statement> {
    let mut splitter = Splitter::default();
    file.replace("\r\n", "\n").split(['\n', '\r']).for_each(|line| splitter.read(line));
    splitter.cut(true);
    splitter.statements
}

impl Splitter {
    fn read(&mut self, line: &str) {
        if self.in_rows {
            self.in_rows = line != r"\.";
        } else if let Some(command) = line.trim_start().strip_prefix('\\')
            && scan(&self.pending).is_ok()
        {
            if !INERT_COMMANDS.contains(&command.split_whitespace().next().unwrap_or_default()) {
                self.pending += line;
                self.push_psql_command();
            }
        } else {
            self.pending += line;
            if line.contains([';', '\\']) {
                self.cut(false);
            }
        }
        self.pending.push('\n');
    }

    /// Takes each whole statement out of `pending`, or at the end of the file all that is left.
    fn cut(&mut self, is_end: bool) {
        let tokens = match scan(&self.pending) {
            Ok(tokens) => tokens,
            Err(pg_query::Error::Scan(why)) if why.starts_with("unterminated") && !is_end => return,
            Err(error) => {
                // The first blank or commented lines are no part of it.
                let is_blank = |line: &&str| line.trim().is_empty() || line.starts_with("--");
                let blank = self.pending.split_inclusive('\n').take_while(is_blank).map(str::len);
                self.push(blank.sum(), self.pending.len(), Err(rejection(error, &[])));
                return self.discard(self.pending.len());
            }
        };
        let mut taken = 0;
        let mut first = None;
        for (index, token) in tokens.iter().enumerate() {
            let (start, end) = span(token);
            match token.token() {
                Token::SqlComment if self.pending[start..end].contains(DJANGO_PYTHON) => {
                    if first.is_none() {
                        self.push(start, end, Err(Cost::NotJudged.because("it runs Python")));
                        taken = end;
                    }
                }
                Token::SqlComment | Token::CComment => {}
                Token::Ascii92 => {
                    self.discard(span(&tokens[first.unwrap_or(index)]).0);
                    return self.push_psql_command();
                }
                Token::Ascii59 if first.is_none() => taken = end,
                Token::Ascii59 => {
                    if first.is_some_and(|first| self.parse(&tokens[first..index], false)) {
                        first = None;
                        taken = end;
                    }
                }
                _ => first = first.or(Some(index)),
            }
        }
        if let Some(first) = first.filter(|_| is_end) {
            self.parse(&tokens[first..], true);
        }
        self.discard(taken);
    }

    /// False if the statement goes on, as a rule's or a function's body does after a semicolon.
    fn parse(&mut self, tokens: &[ScanToken], is_end: bool) -> bool {
        let start = span(&tokens[0]).0;
        let end = span(&tokens[tokens.len() - 1]).1;
        let can_go_on =
            || tokens.iter().any(|it| [Token::Atomic, Token::Rule].contains(&it.token()));
        let parsed = match pg_query::parse(&self.pending[start..end], 0) {
            Err(pg_query::Error::Parse(why))
                if why.ends_with("end of input") && !is_end && can_go_on() =>
            {
                return false;
            }
            Err(error) => Err(rejection(error, tokens)),
            Ok(mut parsed) => (parsed.protobuf.stmts.pop().and_then(|raw| raw.stmt?.node))
                .filter(|_| parsed.protobuf.stmts.is_empty())
                .ok_or_else(|| Cost::NotJudged.because("it is not one statement")),
        };
        if let Ok(NodeEnum::CopyStmt(copy)) = &parsed {
            self.in_rows = copy.is_from && copy.filename.is_empty();
        }
        self.push(start, end, parsed);
        true
    }

    /// `pending` ends with a psql command, which may send or discard the SQL before it.
    fn push_psql_command(&mut self) {
        let start = self.pending.rfind('\n').map_or(0, |newline| newline + 1);
        let words = Vec::from_iter(self.pending[start..].split_whitespace().map(str::to_lowercase));
        self.in_rows = words.first().is_some_and(|first| first == r"\copy")
            && words.iter().any(|word| word.trim_end_matches(';') == "stdin");
        let unknown = Cost::NotJudged.because("watchd does not follow this command of psql");
        self.push(start, self.pending.len(), Err(unknown));
        self.discard(self.pending.len());
    }

    fn push(&mut self, start: usize, end: usize, parsed: Result<NodeEnum, Effect>) {
        let line = self.lines_before_pending + self.pending[..start].matches('\n').count() + 1;
        self.statements.push(Statement { line, text: self.pending[start..end].into(), parsed });
    }

    fn discard(&mut self, bytes: usize) {
        self.lines_before_pending += self.pending.drain(..bytes).filter(|it| *it == '\n').count();
    }
}

fn scan(sql: &str) -> pg_query::Result<Vec<ScanToken>> {
    // With no token to return, the library makes a slice from a null pointer.
    if sql.trim().is_empty() { Ok(Vec::new()) } else { pg_query::scan_tokens(sql) }
}

fn span(token: &ScanToken) -> (usize, usize) {
    (token.start as usize, token.end as usize)
}

fn rejection(error: pg_query::Error, tokens: &[ScanToken]) -> Effect {
    match error {
        _ if tokens.iter().any(|token| token.token() == Token::Ascii58) => Cost::NotJudged
            .because("it seems to use a variable of psql. Put the value in its place"),
        pg_query::Error::Parse(why) | pg_query::Error::Scan(why)
            if !why.starts_with("stack depth") =>
        {
            // After an open quote, the message has all the rest of the file.
            Cost::Fails.because(why.lines().next().unwrap_or_default())
        }
        pg_query::Error::Conversion(_) => {
            Cost::Fails.because("it has a zero byte. Save the file as UTF-8")
        }
        _ => Cost::NotJudged.because("it is nested too deeply"),
    }
}
