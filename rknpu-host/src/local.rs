//! Rows that each thread keeps, so that steady work allocates nothing and stays in that thread's cache.

use std::cell::Cell;
use std::thread::LocalKey;

/// Lends `work` a row of `len` elements from this thread's `store`, which grows if need be. They hold whatever the last use
/// left in them.
pub fn with_row<T: Clone + Default, R>(
    store: &'static LocalKey<Cell<Vec<T>>>,
    len: usize,
    work: impl FnOnce(&mut [T]) -> R,
) -> R {
    let mut row = store.take();
    row.resize(len.max(row.len()), T::default());
    let result = work(&mut row[..len]);
    store.set(row);
    result
}

/// Declares stores for [`with_row`].
macro_rules! rows {
    ($($name:ident: $type:ty),*) => {
        thread_local! {
            $(static $name: std::cell::Cell<Vec<$type>> = const { std::cell::Cell::new(Vec::new()) };)*
        }
    };
}
pub(crate) use rows;
