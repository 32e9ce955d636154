//! The messages of a backlog that have been received and not yet decoded.
//!
//! The server gathers a whole chunk before it sends any of it. So a chunk is taken in as fast as it
//! comes, and the server gathers the next while this one is decoded and stored.

use std::collections::VecDeque;

use crate::wire::Wal;

const BYTES_MAX: usize = 48 << 20;
/// How much is decoded between two reads of the socket.
const TURN_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct ReadAhead {
    messages: VecDeque<Wal>,
    bytes: usize,
    /// Of the messages that have been taken in this turn.
    taken_bytes: usize,
}

fn bytes_of(message: &Wal) -> usize {
    size_of::<Wal>() + if let Wal::Data(data) = message { data.len() } else { 0 }
}

impl ReadAhead {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.bytes < BYTES_MAX
    }

    pub fn push(&mut self, message: Wal) {
        self.bytes += bytes_of(&message);
        self.messages.push_back(message);
    }

    pub fn begin_turn(&mut self) {
        self.taken_bytes = 0;
    }

    /// `None` also once the turn is over.
    pub fn pop(&mut self) -> Option<Wal> {
        let message = self.messages.pop_front_if(|_| self.taken_bytes < TURN_BYTES)?;
        self.bytes -= bytes_of(&message);
        self.taken_bytes += bytes_of(&message);
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_fills_up_and_gives_everything_back_in_order_a_turn_at_a_time() {
        let message = |number: u8| Wal::Data(vec![number; TURN_BYTES / 2].into());
        let mut ahead = ReadAhead::default();
        let mut count = 0;
        while ahead.has_room() {
            ahead.push(message(count));
            count += 1;
        }
        assert_eq!(usize::from(count), 2 * BYTES_MAX / TURN_BYTES);
        for first in (0..count).step_by(2) {
            ahead.begin_turn();
            let turn = Vec::from_iter(std::iter::from_fn(|| ahead.pop()));
            assert!(turn == [message(first), message(first + 1)] && ahead.has_room());
        }
        assert!(ahead.is_empty());
    }
}
