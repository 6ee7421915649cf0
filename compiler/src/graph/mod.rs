//! The untyped graph: values, and nodes in program order.

mod area;
mod block;
mod contents;
mod initial;
mod mapping;
mod moves;
mod operator;
mod rewrite;
mod saved;
mod stored_names;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::{any::Any, sync::Arc};

pub use area::Area;
pub(crate) use block::OpenScan;
pub use block::Step;
pub use contents::{Contents, Key};
pub use initial::Initial;
pub use mapping::Mapping;
pub use moves::Move;
pub(crate) use operator::{InnerGraph, Operator, Stacked, is_equal};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
pub use stored_names::StoredNames;
use tilewright_runtime::text::{self, Text};
use tilewright_runtime::{DType, Result, fail};
pub use value::{Info, Origin, Role, SourceLocation, Type, Value};

use crate::gradient::{Detours, Reread};

/// The inputs or the results of a node. The passes copy nodes often, and most have few.
pub(crate) type Values = SmallVec<[Value; 2]>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Node {
    #[serde(with = "crate::ops::registry")]
    pub op: Arc<dyn Operator>,
    pub inputs: Values,
    pub outputs: Values,
    /// The variables that it assigns.
    pub writes: Vec<Value>,
    /// `None` for an unscoped node: one that was traced outside any block. It is copied into each block
    /// that uses it.
    pub block: Option<usize>,
    #[serde(deserialize_with = "text::read")]
    pub step: Text,
    #[serde(rename = "place")]
    pub location: SourceLocation,
    /// The number of the marked part that it belongs to, if it is computed again for its gradient.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recomputed: Option<usize>,
    /// A map that reads its result, and that fusion has merged into it.
    #[serde(skip)]
    pub epilogue: Option<Box<Node>>,
}

impl Node {
    pub fn op<T: Operator>(&self) -> Option<&T> {
        (&*self.op as &dyn Any).downcast_ref()
    }

    /// Whether it must run even if nothing uses its results.
    pub fn has_effect(&self) -> bool {
        !self.writes.is_empty() || self.op.has_effect()
    }

    /// Whether a gradient rule added it.
    pub fn is_gradient(&self) -> bool {
        self.step == crate::gradient::STEP
    }

    /// Its inputs, with those of its epilogue.
    pub fn reads(&self) -> impl Iterator<Item = Value> {
        let fused = self.epilogue.iter().flat_map(|map| &map.inputs).filter(|input| !self.outputs.contains(input));
        self.inputs.iter().chain(fused).copied()
    }
}

/// Tensors, the operations on them, and programs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "saved::Unchecked")]
pub struct Graph {
    values: Vec<Info>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) programs: Vec<(String, Step)>,
    pub(crate) blocks: usize,
    pub(crate) rereads: BTreeSet<Reread>,
    /// The other names that files may have for the variables.
    #[serde(skip_serializing_if = "StoredNames::is_empty")]
    pub stored_names: StoredNames,
    #[serde(skip)]
    open_block: Option<usize>,
    /// The scans whose bodies are being built, from the outermost.
    #[serde(skip)]
    pub(crate) scans: Vec<OpenScan>,
    /// The open block's copies of unscoped values.
    #[serde(skip)]
    adopted: FxHashMap<Value, Value>,
    #[serde(skip)]
    names: FxHashMap<String, Value>,
    /// The [root](Self::root) of each view, so that a long chain of views is not walked again for each of them.
    #[serde(skip)]
    roots: FxHashMap<Value, Value>,
    /// How often each rule of the simplify pass has fired, by its name.
    #[serde(skip)]
    pub(crate) fired: BTreeMap<String, usize>,
    #[serde(skip)]
    pub(crate) detours: Detours,
    /// The marked part that the nodes which are added next belong to.
    #[serde(skip)]
    pub(crate) recomputed: Option<usize>,
    /// The source location of the nodes that are added next.
    #[serde(skip)]
    pub location: SourceLocation,
    /// The step that those nodes are reported under.
    #[serde(skip)]
    pub step: Text,
}

impl Default for Graph {
    fn default() -> Self {
        Self {
            values: Vec::new(),
            nodes: Vec::new(),
            programs: Vec::new(),
            blocks: 0,
            rereads: BTreeSet::new(),
            stored_names: StoredNames::default(),
            open_block: None,
            scans: Vec::new(),
            adopted: FxHashMap::default(),
            names: FxHashMap::default(),
            roots: FxHashMap::default(),
            fired: BTreeMap::new(),
            detours: Detours::default(),
            recomputed: None,
            location: SourceLocation::caller(),
            step: "fwd",
        }
    }
}

impl Graph {
    /// Every value, by index.
    pub fn values(&self) -> &[Info] {
        &self.values
    }

    /// About how much memory its values and nodes take, without the contents of tensors.
    pub fn description_bytes(&self) -> usize {
        const HEAP_BYTES: usize = 128;
        self.values.len() * (size_of::<Info>() + HEAP_BYTES) + self.nodes.len() * (size_of::<Node>() + HEAP_BYTES)
    }

    /// The type of a value.
    pub fn ty(&self, value: Value) -> &Type {
        &self.values[value.0].ty
    }

    /// The shape of a value.
    pub fn shape(&self, value: Value) -> &[usize] {
        &self.ty(value).shape
    }

    /// The element type of a value.
    pub fn dtype(&self, value: Value) -> DType {
        self.ty(value).dtype
    }

    /// Whether the value can be assigned.
    pub fn is_variable(&self, value: Value) -> bool {
        matches!(self.values[value.0].origin, Origin::Variable(_))
    }

    /// How a message refers to a value.
    pub fn describe(&self, value: Value) -> String {
        let Info { name, location, .. } = &self.values[value.0];
        match (name, self.producer(value)) {
            (Some(name), _) => format!("`{name}`"),
            (None, Some(node)) => format!("the result of {} at {}", node.op.name(), location),
            (None, None) => format!("the constant at {location}"),
        }
    }

    /// The variable of this name.
    pub fn variable_named(&self, name: &str) -> Option<Value> {
        self.names.get(name).copied()
    }

    /// `base`, with a number if there is already a variable `base.field`.
    pub fn unused_name(&self, base: &str, field: &str) -> String {
        numbered(base, |name| self.variable_named(&format!("{name}.{field}")).is_none())
    }

    /// Adds an input, a variable or a constant. The names of variables must differ.
    pub fn leaf(&mut self, name: Option<&str>, ty: Type, origin: Origin) -> Result<Value> {
        check_size(&ty)?;
        if let Origin::Variable(initial) | Origin::Constant(initial) = &origin {
            initial.check(&ty)?;
        }
        let value = Value(self.values.len());
        if let (Some(name), Origin::Variable(_)) = (name, &origin) {
            if let Some(first) = self.variable_named(name).map(|first| self.values[first.0].location) {
                fail!(Graph, "there is already a variable named `{name}`, from {first}");
            }
            self.names.insert(name.to_string(), value);
        }
        self.values.push(Info {
            ty,
            origin,
            name: name.map(str::to_string),
            location: self.location,
            role: Role::State,
            mapping: None,
        });
        Ok(value)
    }

    /// Adds a variable.
    pub fn variable(&mut self, name: &str, ty: Type, initial: Initial, role: Role) -> Result<Value> {
        self.leaf(Some(name), ty, Origin::Variable(initial)).inspect(|value| self.values[value.0].role = role)
    }

    /// Replaces the first contents of a variable or a constant.
    pub fn set_initial(&mut self, value: Value, new: Initial) -> Result {
        let Some(Info { ty, origin: Origin::Variable(initial) | Origin::Constant(initial), .. }) =
            self.values.get_mut(value.0)
        else {
            fail!(Graph, "tensor {} has no first contents", value.0);
        };
        new.check(ty).map(|()| *initial = new)
    }

    /// Makes an input or a variable a constant.
    pub fn fix(&mut self, leaf: Value, contents: Contents) -> Result {
        let initial = Initial::Bytes(contents);
        initial.check(self.ty(leaf))?;
        if self.nodes.iter().any(|node| node.writes.contains(&leaf)) {
            fail!(Graph, "{} is assigned, so it cannot be a constant", self.describe(leaf));
        }
        self.names.retain(|_, variable| *variable != leaf);
        self.values[leaf.0].origin = Origin::Constant(initial);
        Ok(())
    }

    /// Gives a computed value a name.
    pub(crate) fn set_name(&mut self, value: Value, name: &str) {
        self.values[value.0].name = Some(name.into());
    }

    /// The variables that have one of these roles.
    pub fn variables(&self, has_role: impl Fn(Role) -> bool) -> impl Iterator<Item = Value> {
        (0..self.values.len())
            .map(Value)
            .filter(move |&value| self.is_variable(value) && has_role(self.values[value.0].role))
    }

    /// The name of a value, or nothing.
    pub fn name(&self, value: Value) -> &str {
        self.values[value.0].name.as_deref().unwrap_or_default()
    }

    /// The inputs of the node that computes a value. A leaf has none.
    pub fn operands(&self, value: Value) -> &[Value] {
        self.producer(value).map_or(&[], |node| &node.inputs)
    }

    pub(crate) fn producer(&self, value: Value) -> Option<&Node> {
        self.producer_index(value).map(|index| &self.nodes[index])
    }

    pub(crate) fn producer_index(&self, value: Value) -> Option<usize> {
        if let Origin::Node(index) = self.values[value.0].origin { Some(index) } else { None }
    }

    /// The value whose memory `value` is a view of.
    pub(crate) fn root(&self, mut value: Value) -> Value {
        while let Some(node) = self.producer(value).filter(|node| node.op.is_view()) {
            value = self.roots.get(&value).copied().unwrap_or(node.inputs[0]);
        }
        value
    }

    /// Records the root of a node's result, if that is a view. Earlier nodes must have been noted.
    fn note_root(&mut self, node: usize) {
        let Node { op, inputs, outputs, .. } = &self.nodes[node];
        if let (true, &[input], &[view]) = (op.is_view(), &inputs[..], &outputs[..]) {
            self.roots.insert(view, self.root(input));
        }
    }

    /// Adds a node with one result.
    pub(crate) fn apply(&mut self, op: impl Operator, inputs: &[Value], output: Type) -> Result<Value> {
        self.add_one(Arc::new(op), inputs, output)
    }

    /// The part of [`Self::apply`] that is not generic, so that it is compiled once.
    fn add_one(&mut self, op: Arc<dyn Operator>, inputs: &[Value], output: Type) -> Result<Value> {
        check_size(&output)?;
        let inputs = inputs.iter().map(|&input| self.adopt(input)).collect();
        Ok(self.push(self.new_node(op, inputs), [output])[0])
    }

    pub(crate) fn add(
        &mut self,
        op: Arc<dyn Operator>,
        inputs: &[Value],
        outputs: Vec<Type>,
        writes: &[Value],
    ) -> Result<Vec<Value>> {
        outputs.iter().try_for_each(check_size)?;
        if let Some(&target) = writes.iter().find(|&&target| !self.is_variable(target)) {
            fail!(Graph, "{} is not a variable, so it cannot be written", self.describe(target));
        }
        if let (Some(&target), None) = (writes.first(), self.open_block) {
            let target = self.describe(target);
            fail!(Graph, "{target} is assigned outside any step: do it in a `#[program]` or in `graph.update`");
        }
        if let (Some(&target), false) = (writes.first(), self.scans.is_empty()) {
            fail!(Graph, "{} is assigned inside a scan: make it part of the scan's state", self.describe(target));
        }
        let inputs = inputs.iter().map(|&input| self.adopt(input)).collect();
        if !writes.is_empty() {
            self.adopted.clear();
        }
        Ok(self.push(Node { writes: writes.to_vec(), ..self.new_node(op, inputs) }, outputs).to_vec())
    }

    /// A node without results, for the block, the step and the source line that nodes are being added for.
    pub(crate) fn new_node(&self, op: Arc<dyn Operator>, inputs: Values) -> Node {
        let Self { open_block: block, step, location, recomputed, .. } = *self;
        let (outputs, writes) = Default::default();
        Node { op, inputs, outputs, writes, block, step, location, recomputed, epilogue: None }
    }

    fn push(&mut self, node: Node, outputs: impl IntoIterator<Item = Type>) -> Values {
        let first = self.values.len();
        let info = |ty| Info {
            ty,
            origin: Origin::Node(self.nodes.len()),
            name: None,
            location: node.location,
            role: Role::State,
            mapping: None,
        };
        self.values.extend(outputs.into_iter().map(info));
        let values: Values = (first..self.values.len()).map(Value).collect();
        self.nodes.push(Node { outputs: values.clone(), ..node });
        self.note_root(self.nodes.len() - 1);
        values
    }
}

/// The first of `base`, `base_1`, `base_2`… that is free.
fn numbered(base: &str, is_free: impl Fn(&str) -> bool) -> String {
    let mut names = (0..).map(|number| if number == 0 { base.to_string() } else { format!("{base}_{number}") });
    names.find(|name| is_free(name)).unwrap_or_default()
}

/// The most elements in a tensor. It leaves room to widen any tensor, and to add offsets, without overflow.
pub const MAX_ELEMENTS: usize = if usize::BITS < 64 { usize::MAX >> 4 } else { usize::MAX >> 16 };

pub(crate) fn check_size(ty: &Type) -> Result {
    match ty.shape.iter().try_fold(1usize, |elements, &size| elements.checked_mul(size.max(1))) {
        Some(elements) if elements <= MAX_ELEMENTS => Ok(()),
        _ if usize::BITS < 64 => {
            fail!(
                OutOfMemory,
                "a tensor of {ty} is too big for a 32-bit machine, whose limit is {MAX_ELEMENTS} elements"
            )
        }
        _ => fail!(OutOfMemory, "a tensor of {ty} is too big for any machine"),
    }
}
