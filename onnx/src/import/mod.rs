//! Turns nodes into the graph's primitives. Shapes and settings are folded only when an operator asks for them.

mod constant;
mod deciding;
mod narrow;
mod node;
mod ops;
mod quantised;
mod signature;
pub mod stage;
mod support;
mod tables;
mod tensor;
mod term;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

pub use support::{check_supported, unsupported};
use tilewright_compiler::simplify::Rule;
use tilewright_compiler::{Contents, Folder, Graph, Initial, Origin, SourceLocation, Value};
use tilewright_runtime::{DType, Result, fail};
use tilewright_session::Options;

use self::{node::Node, tensor::Tensor};
use crate::order::{Initializer, describe, initializers, needed};
use crate::tensor::Data;
use crate::{Model, limits, proto};

/// What a name stands for.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Tensor(Value),
    /// Its length is known at compile time.
    Sequence(Vec<Value>),
    /// An input that is left out, or an empty optional.
    Absent,
}

pub struct Settings {
    /// What the `f32` operands of products are rounded to.
    pub precision: DType,
    /// The leaves that may become constants, if they decide a shape or a setting.
    pub offered: HashMap<Value, Contents>,
    /// The rules that are applied to each node at once. All others wait for the compiler's pass.
    pub rules: Vec<Rule>,
    /// Whether gradients may be taken of the results.
    pub has_gradients: bool,
    /// Whether quantised operands are multiplied as integers. Otherwise every node is computed as it is written.
    pub keeps_integers: bool,
}

impl Settings {
    /// For a model that only runs, and is compiled with `options`.
    pub fn for_inference(precision: DType, options: &Options) -> Self {
        let keeps_integers = tilewright_session::allows_rewrites(options);
        Self { precision, offered: HashMap::new(), rules: Vec::new(), has_gradients: false, keeps_integers }
    }
}

/// Adds the nodes that `wanted` need beyond what is `known`, and their results to that.
pub fn import(
    graph: &mut Graph,
    model: &Model,
    settings: Settings,
    known: &mut HashMap<String, Item>,
    wanted: &[&str],
) -> Result<Vec<Value>> {
    support::check_nodes(model, &needed(&model.graph().nodes, wanted, |name| known.contains_key(name))?)?;
    let location = graph.location;
    let importer = Importer::new(std::mem::take(graph), settings);
    let frame = Frame { opset: model.opset(), functions: Rc::new(Functions::new(model)), attributes: HashMap::new() };
    let mut scope = Scope::new(model.graph(), None, std::mem::take(known));
    let results = importer.run(&model.graph().nodes, &mut scope, &frame, wanted);
    *graph = importer.graph.into_inner();
    *known = scope.items.into_inner();
    graph.location = location;
    let tensor = |(item, name): (Item, &&str)| match item {
        Item::Tensor(value) => Ok(value),
        _ => fail!(
            Graph,
            "`{}` is a sequence or an empty optional, and only tensors can be results",
            name.escape_debug()
        ),
    };
    results?.into_iter().zip(wanted).map(tensor).collect()
}

/// `names`, for a message.
pub fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| format!("`{}`", name.escape_debug())).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

/// How a node is imported, once its inputs and attributes have been checked.
#[derive(Clone, Copy)]
pub struct Operator {
    lowering: ops::Lowering,
    pub opset: i64,
}

impl Operator {
    fn of(node: &proto::Node, default_opset: Option<i64>) -> Result<Self> {
        let Some(lowering) = ops::lowering(node) else { fail!(Graph, "the operator is not supported") };
        let opset = ops::opset(node, default_opset)?;
        signature::check_operator(node, opset).map(|()| Self { lowering, opset })
    }
}

/// A model's own functions, by domain, name and overload.
struct Functions<'a>(HashMap<[&'a str; 3], &'a proto::Function>);

impl<'a> Functions<'a> {
    fn new(model: &'a Model) -> Self {
        Self(
            model
                .proto
                .functions
                .iter()
                .map(|function| ([&*function.domain, &function.name, &function.overload], function))
                .collect(),
        )
    }

    fn of(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        self.0.get(&[&*node.domain, &node.op, &node.overload]).copied()
    }
}

/// What the nodes of a model, or of one call of a function, have in common.
struct Frame<'a> {
    opset: Option<i64>,
    functions: Rc<Functions<'a>>,
    /// Those of the call.
    attributes: HashMap<&'a str, &'a proto::Attribute>,
}

impl<'a> Frame<'a> {
    fn resolve(&self, attribute: &'a proto::Attribute) -> Option<&'a proto::Attribute> {
        if attribute.reference.is_empty() {
            Some(attribute)
        } else {
            self.attributes.get(&*attribute.reference).copied()
        }
    }
}

/// The names of one graph. An initializer becomes a constant when it is first read.
#[derive(Default)]
struct Scope<'a> {
    items: RefCell<HashMap<String, Item>>,
    initializers: HashMap<&'a str, Initializer<'a>>,
    outer: Option<&'a Scope<'a>>,
}

impl<'a> Scope<'a> {
    fn new(graph: &'a proto::Graph, outer: Option<&'a Self>, items: HashMap<String, Item>) -> Self {
        Self { items: items.into(), initializers: initializers(graph).collect(), outer }
    }

    fn get(&self, importer: &Importer, name: &str) -> Result<Item> {
        let known = self.items.borrow().get(name).cloned();
        match (known, self.initializers.get(name), self.outer) {
            _ if name.is_empty() => Ok(Item::Absent),
            (Some(item), ..) => Ok(item),
            (_, Some(&initializer), _) => {
                let item = Item::Tensor(importer.initializer(initializer)?.value);
                self.items.borrow_mut().insert(name.into(), item.clone());
                Ok(item)
            }
            (.., Some(outer)) => outer.get(importer, name),
            _ => fail!(Graph, "`{}` is neither given nor computed by any node", name.escape_debug()),
        }
    }
}

struct Importer {
    graph: RefCell<Graph>,
    settings: Settings,
    folder: RefCell<Folder>,
    /// The integers of less than a byte, with their bits.
    narrow_bits: RefCell<HashMap<Value, usize>>,
    notes: quantised::Notes,
    tables: tables::Tables,
    /// Whether the latest node has asked for elements that are not known at compile time.
    lacks_elements: Cell<bool>,
    depth: Cell<usize>,
    nodes: Cell<usize>,
    last_value: usize,
    /// The inputs that may decide a shape, if this imports a stage of a predictor.
    deciding: Option<deciding::Deciding>,
}

impl Importer {
    fn new(graph: Graph, settings: Settings) -> Self {
        Self {
            last_value: graph.values().len() + limits::VALUES,
            graph: RefCell::new(graph),
            settings,
            folder: RefCell::default(),
            narrow_bits: RefCell::default(),
            notes: quantised::Notes::default(),
            tables: tables::Tables::default(),
            lacks_elements: Cell::new(false),
            depth: Cell::new(0),
            nodes: Cell::new(0),
            deciding: None,
        }
    }

    fn initializer(&self, initializer: Initializer<'_>) -> Result<Tensor<'_>> {
        let (Data { ty, contents }, packed) = match initializer {
            Initializer::Dense(tensor) => (Data::of(tensor)?, crate::tensor::packed(tensor.data_type.into())),
            Initializer::Sparse(tensor) => (Data::of_sparse(tensor)?, None),
        };
        let constant = self.build(|graph| graph.leaf(None, ty, Origin::Constant(Initial::Bytes(contents))))?;
        Ok(constant.with_bits(packed.map(|(bits, _)| bits)))
    }

    /// Gradients are taken and caches are tied before the compiler's passes run, so the rules for those are applied here.
    fn apply_rules(&self, results: &mut [Item]) {
        if let [Item::Tensor(value), ..] = results
            && !self.settings.rules.is_empty()
        {
            *value = self.graph.borrow_mut().simplify_now(*value, &self.settings.rules, &self.folder);
        }
    }

    /// Counts work that a small file could ask for without end.
    fn spend(&self, nodes: usize) -> Result {
        self.nodes.set(self.nodes.get().saturating_add(nodes));
        if self.nodes.get() > limits::NODES {
            fail!(
                OutOfMemory,
                "with its functions and loops expanded, the model has more than the limit of {} nodes",
                limits::NODES
            );
        }
        Ok(())
    }

    fn run<'a>(
        &self,
        nodes: &'a [proto::Node],
        scope: &mut Scope<'_>,
        frame: &Frame<'a>,
        wanted: &[&str],
    ) -> Result<Vec<Item>> {
        if self.depth.get() > limits::NESTING {
            fail!(Graph, "its functions and graphs nest more deeply than the limit of {}", limits::NESTING);
        }
        self.spend(1 + nodes.len())?;
        let order = needed(nodes, wanted, |name| scope.items.borrow().contains_key(name))?;
        let location = self.graph.borrow().location;
        self.depth.update(|depth| depth + 1);
        let outcome = order.into_iter().try_for_each(|node| {
            let location = SourceLocation::named(&describe(node));
            self.graph.borrow_mut().location = location;
            self.lacks_elements.set(false);
            let results = self.apply(node, scope, frame).map_err(|error| error.about(location))?;
            let mut items = scope.items.borrow_mut();
            node.outputs.iter().zip(results).for_each(|(name, item)| _ = items.entry(name.clone()).or_insert(item));
            Ok(())
        });
        self.depth.update(|depth| depth - 1);
        self.graph.borrow_mut().location = location;
        outcome.and_then(|()| wanted.iter().map(|name| scope.get(self, name)).collect())
    }

    fn apply<'a>(&self, proto: &'a proto::Node, scope: &Scope<'_>, frame: &Frame<'a>) -> Result<Vec<Item>> {
        let inputs: Vec<Item> = proto.inputs.iter().map(|name| scope.get(self, name)).collect::<Result<_>>()?;
        match (ops::lowering(proto), frame.functions.of(proto)) {
            (None, Some(function)) => self.checked_results(proto, self.call(function, proto, inputs, frame)?),
            _ => self.lower(proto, Operator::of(proto, frame.opset)?, inputs, scope, frame),
        }
    }

    fn lower<'a>(
        &self,
        proto: &'a proto::Node,
        Operator { lowering, opset }: Operator,
        inputs: Vec<Item>,
        scope: &Scope<'_>,
        frame: &Frame<'a>,
    ) -> Result<Vec<Item>> {
        let node = Node { importer: self, proto, inputs, scope, frame, opset };
        let mut results = quantised::lower(&node, lowering)?;
        narrow::follow(&node, &results);
        self.apply_rules(&mut results);
        self.checked_results(proto, results)
    }

    /// As many results as the node names.
    fn checked_results(&self, proto: &proto::Node, mut results: Vec<Item>) -> Result<Vec<Item>> {
        if proto.outputs.iter().skip(results.len()).any(|name| !name.is_empty()) {
            fail!(Graph, "it has {} outputs, but can have only {}", proto.outputs.len(), results.len());
        }
        results.truncate(proto.outputs.len());
        for item in &results {
            if let &Item::Tensor(value) = item {
                limits::check_shape(self.graph.borrow().shape(value))?;
            }
        }
        Ok(results)
    }

    fn call<'a>(
        &self,
        function: &'a proto::Function,
        node: &'a proto::Node,
        inputs: Vec<Item>,
        outer: &Frame<'a>,
    ) -> Result<Vec<Item>> {
        signature::check_call(node, function)?;
        let given = node.attributes.iter().filter_map(|attribute| Some((&*attribute.name, outer.resolve(attribute)?)));
        let attributes = function.defaults.iter().map(|attribute| (&*attribute.name, attribute)).chain(given).collect();
        let frame = Frame {
            opset: proto::version(&function.opsets).or(outer.opset),
            functions: outer.functions.clone(),
            attributes,
        };
        let items = function.inputs.iter().cloned().zip(inputs.into_iter().chain(std::iter::repeat(Item::Absent)));
        let outputs: Vec<&str> = function.outputs.iter().take(node.outputs.len()).map(String::as_str).collect();
        self.run(
            &function.nodes,
            &mut Scope { items: RefCell::new(items.collect()), ..Scope::default() },
            &frame,
            &outputs,
        )
    }
}
