//! How the weights of a model whose size is known are shared among address spaces.
//!
//! If a model filled its first space, the caches of those layers would have to lie in another, and the vendor's driver
//! would switch domains twice in each layer. With room left in every space, it switches only where the weights do.

/// A model that needs several spaces leaves at least one part in so many of each for its caches.
const CACHE_SHARE: usize = 4;

/// Weights that are still to come. Its ends are counts of all the bytes of weights that the device then holds.
pub struct Forecast {
    end: usize,
    /// The bytes that each space should get.
    share: usize,
    /// Where the current space has had those.
    share_end: usize,
}

impl Forecast {
    /// Plans how `coming` more bytes of weights are shared among address spaces, beside the `placed` bytes that the device
    /// has already. The current space has `held` of those, and any space takes `capacity`.
    ///
    /// If all fit one space, it gets all. Otherwise they are shared evenly among the fewest that leave room for attention's
    /// caches. `end` and `share_end` are what `placed` will be once all weights have come, and once the current space has
    /// had its share.
    pub fn new(placed: usize, coming: usize, held: usize, capacity: usize) -> Self {
        let end = placed.saturating_add(coming);
        if end <= capacity {
            return Self { end, share: end, share_end: end };
        }
        let spaces = end.div_ceil(capacity - capacity / CACHE_SHARE);
        let share = end.div_ceil(spaces);
        Self { end, share, share_end: placed.saturating_add(share.saturating_sub(held)) }
    }

    /// The bytes that the current space is still to get.
    pub fn due(&self, placed: usize) -> usize {
        self.end.min(self.share_end).saturating_sub(placed)
    }

    pub fn is_met(&self, placed: usize) -> bool {
        placed >= self.end
    }

    /// Notes that the next weights go to another space.
    pub fn move_on(&mut self, placed: usize) {
        self.share_end = placed.saturating_add(self.share);
    }
}
