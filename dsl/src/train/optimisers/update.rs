//! What all optimisers share: their variables and groups, and the update of one parameter.

use std::collections::BTreeMap;

use tilewright_codelets::expr::{Builder, Id};
use tilewright_compiler::{self as compiler, Initial, Origin, Role, Type, Value};
use tilewright_runtime::{DType, Result, fail};

use super::{Group, Schedule, Setting, check_setting};
use crate::tensor::handle::{GraphId, Handle};
use crate::train::state::{for_parameter, new_owner, scalar, update_if};
use crate::{Gradients, Graph};

/// The variables and settings that all optimisers have.
#[derive(Clone, Debug)]
pub(super) struct Common {
    name: String,
    pub rate: Handle,
    pub steps: Handle,
    /// The first value of each setting. A later entry replaces an earlier one.
    pub settings: Vec<(Setting, f32)>,
    pub schedule: Option<Schedule>,
    pub groups: Vec<Group>,
}

/// The update of one parameter.
pub(super) struct Update<'a> {
    pub graph: &'a mut compiler::Graph,
    common: &'a Common,
    group: Option<usize>,
    pub parameter: Value,
    pub gradient: Value,
    /// The marks of the rows in which the gradient may differ from zero, if it is a list of rows.
    pub rows: Option<Value>,
    pub rate: Value,
    /// What must be true for an element to change. At first, that is only whether this run takes its step.
    pub conditions: Vec<Value>,
}

impl Common {
    #[track_caller]
    pub fn new(graph: &Graph, base: &str, rate: f32, settings: &[(Setting, f32)]) -> Self {
        let made = graph.id.record(base, &[], |state, _| {
            check_setting("the learning rate", rate, f32::INFINITY)?;
            let (rate, name) = new_owner(&mut state.graph, base, "learning_rate", rate)?;
            Ok(((rate, scalar(&mut state.graph, &format!("{name}.steps"), DType::I64, 0.0)?), name))
        });
        let (variables, name) = made.unzip();
        let (rate, steps) = variables.unzip();
        Self {
            name: name.unwrap_or_default(),
            rate: graph.id.handle(rate),
            steps: graph.id.handle(steps),
            settings: settings.into(),
            schedule: None,
            groups: Vec::new(),
        }
    }

    pub fn first_value(&self, setting: Setting) -> Option<f32> {
        self.settings.iter().rfind(|(listed, _)| *listed == setting).map(|(_, value)| *value)
    }

    /// The variable of a setting, for the parameters of `group` or of none.
    pub fn setting(&self, graph: &mut compiler::Graph, setting: Setting, group: Option<usize>) -> Result<Value> {
        let Some(mut value) = self.first_value(setting) else {
            fail!(Graph, "`{}` has no setting {setting:?}", self.name)
        };
        let mut owner = self.name.clone();
        if let (Setting::WeightDecay, Some(group)) = (setting, group)
            && let Some(own) = self.groups[group].weight_decay
        {
            value = own;
            owner += &format!(".group_{group}");
        }
        setting.check(value)?;
        setting_variable(graph, format!("{owner}.{}", setting.field()), value)
    }

    /// The variable of a group's learning rate, if it has its own.
    pub fn group_rate(&self, graph: &mut compiler::Graph, group: usize) -> Result<Option<Value>> {
        let Some(Group { learning_rate, .. }) = self.groups.get(group) else {
            fail!(Graph, "there is no group {group}, since `{}` has {}", self.name, self.groups.len());
        };
        let Some(rate) = *learning_rate else { return Ok(None) };
        check_setting("the learning rate", rate, f32::INFINITY)?;
        setting_variable(graph, format!("{}.group_{group}.learning_rate", self.name), rate).map(Some)
    }

    #[track_caller]
    pub fn update(&self, gradients: &Gradients, rule: impl Fn(&mut Update<'_>) -> Result) {
        let mut handles = vec![self.rate, self.steps, gradients.graph.handle(None)];
        handles.extend(self.groups.iter().flat_map(|group| &group.members));
        GraphId::of(&handles).record("update", &handles, |state, values| {
            let graph = &mut state.graph;
            let groups = self.group_of_each(graph, &values[3..])?;
            let step = std::mem::replace(&mut graph.step, "update");
            for (entry, gradient) in gradients.present() {
                let parameter = entry.parameter;
                check_learns(graph, parameter)?;
                let group = groups.get(&parameter).copied();
                let rate = group.map_or(Ok(None), |group| self.group_rate(graph, group))?.unwrap_or(values[0]);
                let conditions = Vec::from_iter(gradients.condition(graph, entry)?);
                rule(&mut Update {
                    graph,
                    common: self,
                    group,
                    parameter,
                    gradient,
                    rows: entry.rows,
                    rate,
                    conditions,
                })?;
            }
            graph.increment(values[1])?;
            graph.step = step;
            Ok(())
        });
    }

    /// The group of each of `members`, which are those of all groups in order.
    fn group_of_each(&self, graph: &compiler::Graph, members: &[Value]) -> Result<BTreeMap<Value, usize>> {
        let numbers =
            self.groups.iter().enumerate().flat_map(|(number, group)| group.members.iter().map(move |_| number));
        let mut groups = BTreeMap::new();
        for (&member, number) in members.iter().zip(numbers) {
            if let Some(earlier) = groups.insert(member, number) {
                fail!(
                    Graph,
                    "{} is in the groups {earlier} and {number}, but can be in only one",
                    graph.describe(member)
                );
            }
        }
        Ok(groups)
    }
}

impl Update<'_> {
    fn state(&mut self, field: &str, ty: Type) -> Result<Value> {
        for_parameter(self.graph, &self.common.name, self.parameter, field, ty)
    }

    pub fn moment(&mut self, field: &str) -> Result<Value> {
        self.state(field, Type::new(DType::F32, self.graph.shape(self.parameter)))
    }

    pub fn setting(&mut self, setting: Setting) -> Result<Value> {
        self.common.setting(self.graph, setting, self.group)
    }

    /// Counts this step of the parameter, and returns the variable that holds the count.
    pub fn count_step(&mut self) -> Result<Value> {
        let step = self.state("step", Type::new(DType::I64, &[]))?;
        self.assign(&[step], &[], |builder, x| vec![builder.successor(x[0])])?;
        Ok(step)
    }

    /// The learning rate at `step`, after any schedule.
    pub fn rate_at(&mut self, step: Value) -> Result<Value> {
        match &self.common.schedule {
            Some(schedule) => schedule.apply(self.graph, self.rate, step),
            None => Ok(self.rate),
        }
    }

    /// Assigns `targets` the results of `rule`, unless the step is skipped. `rule` takes the targets, and then `others`.
    pub fn assign(
        &mut self,
        targets: &[Value],
        others: &[Value],
        rule: impl FnOnce(&mut Builder, &[Id]) -> Vec<Id>,
    ) -> Result {
        update_if(self.graph, targets, others, &self.conditions, rule)
    }
}

pub(super) fn check_learns(graph: &compiler::Graph, parameter: Value) -> Result {
    if !graph.is_variable(parameter) {
        fail!(Graph, "{} is not a parameter or a variable, so it cannot learn", graph.describe(parameter));
    }
    Ok(())
}

/// The scalar variable of a setting. Clones of an optimiser share it if they have the same first value.
fn setting_variable(graph: &mut compiler::Graph, mut name: String, value: f32) -> Result<Value> {
    while let Some(known) = graph.variable_named(&name) {
        if matches!(graph.values()[known.0].origin, Origin::Variable(Initial::Fill(first)) if first == value) {
            return Ok(known);
        }
        name.push('_');
    }
    graph.variable(&name, Type::new(DType::F32, &[]), Initial::Fill(value), Role::State)
}
