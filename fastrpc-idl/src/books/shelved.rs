//! IQ2_XS's book, in an order that the DSP can look up with fewer instructions.
//!
//! Each *shelf* of eight entries has at most two different high bytes: that of its first entry, and that of its last. Tiles have an
//! index into this order, and a bit for which of the two it is. The table of high bytes is then a quarter as long.

use super::IQ2_XS;

/// Entries in a shelf.
pub const SHELF: usize = 8;

/// The values of a byte.
const BYTES: usize = 256;

/// The entries of [`IQ2_XS`], shelf by shelf.
pub static BOOK: [u16; 512] = {
    // The book ascends, so the entries with one high byte are neighbours. Find how many they are, and where they end.
    let mut unplaced = [0; BYTES];
    let mut ends = [0; BYTES];
    let mut index = 0;
    while index < IQ2_XS.len() {
        let high = (IQ2_XS[index] >> 8) as usize;
        index += 1;
        unplaced[high] += 1;
        ends[high] = index;
    }

    // Choose a high byte, and take its entries from their end until they or the shelf's room run out.
    let mut book = [0; 512];
    let mut place = 0;
    while place < book.len() {
        let room = SHELF - place % SHELF;
        let high = next_high_byte(&unplaced, room);
        assert!(room == SHELF || unplaced[high] >= room, "a shelf needs a third high byte");
        let end = place + if unplaced[high] < room { unplaced[high] } else { room };
        while place < end {
            unplaced[high] -= 1;
            ends[high] -= 1;
            book[place] = IQ2_XS[ends[high]];
            place += 1;
        }
    }
    book
};

/// Helps to sort a code book's entries into *shelves* of eight that each have at most two different high bytes. Gives the
/// high byte whose entries go next on a shelf that has `room` for so many. `unplaced` counts the entries that are left of
/// each.
///
/// A shelf starts with the rarest. It is filled up by one that fits exactly, or else by the commonest.
const fn next_high_byte(unplaced: &[usize; BYTES], room: usize) -> usize {
    let mut chosen = 0;
    let mut high = 0;
    while high < BYTES {
        let count = unplaced[high];
        let best = unplaced[chosen];
        let is_better = if room == SHELF { count < best } else { best != room && (count == room || count > best) };
        // A `best` of 0 means that none has been chosen yet.
        if count > 0 && (best == 0 || is_better) {
            chosen = high;
        }
        high += 1;
    }
    chosen
}
