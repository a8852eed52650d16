//! One row before and after the mistake, and the rule that says what to do with it now.
//!
//! An image has a cell for each of the table's columns of today, `Cell::Unknown` where the log does not give it. For a table
//! that is written by row events, the logged bytes of each column follow.

use crate::model::{Cell, Cells};

pub type RowCells<'a> = Vec<Cell<'a>>;

/// Tells whether a column of the live row holds a cell.
pub type Holds<'a> = &'a dyn Fn(usize, Cell<'_>) -> bool;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pair<'a> {
    pub before: Option<RowCells<'a>>,
    pub after: Option<RowCells<'a>>,
    /// Someone else changed the row between two of the chosen transactions, so the first of them cannot be taken back.
    pub is_interleaved: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Repair {
    Remove,
    Reinsert,
    /// These columns.
    PutBack(Vec<usize>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// These columns have neither value.
    Changed(Vec<usize>),
    Deleted,
    KeyTaken,
    Interleaved,
    /// These can clear as other rows are put back. Each says what is in the way.
    Blocked(String),
}

/// A row can have both: some cells go back, and others are later work. With neither, it is as before already.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub repair: Option<Repair>,
    pub obstacle: Option<Obstacle>,
}

impl<'a> Pair<'a> {
    /// An empty image is none.
    pub fn of(before: &'a [u8], after: &'a [u8], is_interleaved: bool) -> Self {
        let cells = |image: &'a [u8]| (!image.is_empty()).then(|| Cells(image).collect());
        Self { before: cells(before), after: cells(after), is_interleaved }
    }

    /// The image that has the key under which the mistake left the row, or last saw it.
    pub fn latest(&self) -> &[Cell<'a>] {
        self.after.as_deref().or(self.before.as_deref()).unwrap_or_default()
    }

    /// Adds the row's next change among the chosen ones.
    pub fn then(self, next: Self) -> Self {
        let Self { before, after, is_interleaved } = self;
        let continues =
            |after: &[Cell<'_>], old: &[Cell<'_>]| after.iter().zip(old).all(|(a, b)| a == b || *a == Cell::Unknown);
        let (before, is_broken) = match (before, after, next.before) {
            (before, None, None) => (before, false),
            (before, None, old @ Some(_)) | (before, Some(_), old @ None) => (old, before.is_some()),
            (None, Some(after), Some(old)) if continues(&after, &old) => (None, false),
            (None, Some(_), old) => (old, true),
            (Some(before), Some(after), Some(mut old)) => {
                let mut is_broken = false;
                for ((before, after), old) in before.into_iter().zip(after).zip(&mut old).filter(|((a, b), _)| a != b) {
                    is_broken |= *old != after && *old != before;
                    *old = if *old == after { before } else { *old };
                }
                (Some(old), is_broken)
            }
        };
        Self { before, after: next.after, is_interleaved: is_interleaved || is_broken }
    }

    /// The columns that the verdict depends on, of `written`.
    pub fn compared<'s>(&'s self, written: &'s [usize]) -> impl Iterator<Item = usize> + 's {
        let both = self.before.as_ref().zip(self.after.as_ref());
        written.iter().copied().filter(move |&at| both.is_none_or(|(before, after)| before[at] != after[at]))
    }

    /// `now` is `None` if the row is not there.
    pub fn judge(&self, written: &[usize], now: Option<Holds<'_>>, overwrites: bool) -> Verdict {
        let differing = |image: &[Cell<'_>], holds: Holds<'_>| {
            Vec::from_iter(self.compared(written).filter(|&at| !holds(at, image[at])))
        };
        let (repair, obstacle) = match (&self.before, &self.after, now) {
            (None, None, _) | (None, Some(_), None) => (None, None),
            (Some(_), None, None) => (Some(Repair::Reinsert), None),
            (Some(_), Some(_), None) => (None, self.compared(written).next().map(|_| Obstacle::Deleted)),
            // A column that was added since counts as later work unless it is NULL.
            (None, Some(after), Some(holds)) => match differing(after, holds) {
                changed if changed.is_empty() || overwrites => (Some(Repair::Remove), None),
                changed => (None, Some(Obstacle::Changed(changed))),
            },
            (Some(before), after, Some(holds)) => {
                let open = differing(before, holds).into_iter().filter(|&at| before[at] != Cell::Unknown);
                let is_due = |&at: &usize| overwrites || after.as_ref().is_some_and(|after| holds(at, after[at]));
                let (due, changed): (Vec<usize>, Vec<usize>) = open.partition(is_due);
                let is_stuck = !changed.is_empty();
                let obstacle = if after.is_some() { Obstacle::Changed(changed) } else { Obstacle::KeyTaken };
                ((!due.is_empty()).then_some(Repair::PutBack(due)), is_stuck.then_some(obstacle))
            }
        };
        Verdict { repair, obstacle: obstacle.or(self.is_interleaved.then_some(Obstacle::Interleaved)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(before: &[u64], after: &[u64]) -> Pair<'static> {
        let row = |cells: &[u64]| (!cells.is_empty()).then(|| cells.iter().copied().map(Cell::Unsigned).collect());
        Pair { before: row(before), after: row(after), is_interleaved: false }
    }

    fn judge(pair: &Pair<'_>, now: &[u64]) -> (Option<Repair>, Option<Obstacle>) {
        let holds = |at: usize, cell: Cell<'_>| cell == Cell::Unsigned(now[at]);
        let Verdict { repair, obstacle } = pair.judge(&[0, 1, 2], (!now.is_empty()).then_some(&holds), false);
        (repair, obstacle)
    }

    #[test]
    fn each_cell_goes_back_only_if_it_still_has_the_mistakes_value() {
        let update = pair(&[1, 10, 20], &[1, 11, 21]);
        assert_eq!(judge(&update, &[1, 11, 99]), (Some(Repair::PutBack(vec![1])), Some(Obstacle::Changed(vec![2]))));
        assert_eq!(judge(&update, &[1, 10, 20]), (None, None));
        assert_eq!(judge(&update, &[]), (None, Some(Obstacle::Deleted)));
        assert_eq!(judge(&pair(&[], &[1, 2, 3]), &[1, 2, 4]), (None, Some(Obstacle::Changed(vec![2]))));
        assert_eq!(judge(&pair(&[1, 2, 3], &[]), &[1, 2, 4]), (None, Some(Obstacle::KeyTaken)));
    }

    #[test]
    fn work_between_two_chosen_changes_is_what_comes_back() {
        let first = pair(&[1, 10, 20], &[1, 11, 20]);
        assert_eq!(first.clone().then(pair(&[1, 11, 77], &[])), pair(&[1, 10, 77], &[]));
        let crossed = first.then(pair(&[1, 55, 20], &[1, 56, 20]));
        assert_eq!(crossed, Pair { is_interleaved: true, ..pair(&[1, 55, 20], &[1, 56, 20]) });
        assert_eq!(pair(&[], &[1, 2, 3]).then(pair(&[1, 2, 3], &[])), pair(&[], &[]));
    }
}
