//! Disjoint sets of indices.

/// For each index, itself or an earlier one of its group.
pub struct Groups(Vec<usize>);

impl Groups {
    /// So many groups of one.
    pub fn new(count: usize) -> Self {
        Self((0..count).collect())
    }

    /// The lowest index of its group.
    pub fn first(&mut self, mut index: usize) -> usize {
        while self.0[index] != index {
            self.0[index] = self.0[self.0[index]];
            index = self.0[index];
        }
        index
    }

    pub fn join(&mut self, a: usize, b: usize) {
        let a = self.first(a);
        let b = self.first(b);
        self.0[a.max(b)] = a.min(b);
    }
}
