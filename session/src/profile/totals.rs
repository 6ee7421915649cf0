//! The cost of each operation, and its totals by kind, by source line and by the reason for a copy.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use tilewright_runtime::SetInfo;

/// What some sets took in all runs.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cost {
    /// Their share of the wall-clock time of their phases.
    pub time: Duration,
    /// The part of that time in which threads waited at a barrier.
    pub waiting: Duration,
    pub flops: f64,
    /// How many sets they are.
    pub sets: usize,
}

/// A set that has run.
#[derive(Clone, Debug)]
pub(super) struct Operation {
    pub info: SetInfo,
    pub cost: Cost,
}

/// Operations that have something in common. There is at least one, and the costliest comes first.
pub(super) struct Group<'a> {
    pub members: Vec<&'a Operation>,
    pub cost: Cost,
}

impl<'a> Group<'a> {
    pub fn costliest(&self) -> &'a SetInfo {
        &self.members[0].info
    }
}

pub(super) fn total<'a>(costs: impl IntoIterator<Item = &'a Cost>) -> Cost {
    costs.into_iter().fold(Cost::default(), |total, cost| Cost {
        time: total.time + cost.time,
        waiting: total.waiting + cost.waiting,
        flops: total.flops + cost.flops,
        sets: total.sets + cost.sets,
    })
}

/// Groups the operations that have the same `key`. The costliest group comes first.
pub(super) fn group_by<'a, K: Ord>(
    operations: impl IntoIterator<Item = &'a Operation>,
    key: impl Fn(&'a SetInfo) -> K,
) -> Vec<Group<'a>> {
    let mut by_key = BTreeMap::<K, Vec<&Operation>>::new();
    for operation in operations {
        by_key.entry(key(&operation.info)).or_default().push(operation);
    }
    costliest_first(by_key.into_values().collect())
}

fn costliest_first(groups: Vec<Vec<&Operation>>) -> Vec<Group<'_>> {
    let mut ranked = Vec::new();
    for mut members in groups {
        members.sort_by_cached_key(|operation| Reverse(operation.cost.time));
        ranked.push(Group { cost: total(members.iter().map(|operation| &operation.cost)), members });
    }
    ranked.sort_by_cached_key(|group| Reverse(group.cost.time));
    ranked
}
