//! The importer as a predictor uses it: one node at a time, on tensors that the caller has resolved.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use tilewright_compiler::{Contents, Graph, Initial, Origin, Role, SourceLocation, Type, Value};
use tilewright_runtime::{Error, Result, fail};

pub use super::deciding::Decides;
use super::deciding::Deciding;
use super::{Frame, Functions, Importer, Item, Operator, Scope, Settings, ops, signature};
use crate::order::Initializer;
use crate::{Model, limits, proto};

/// No larger input decides anything, so none is copied for that.
const DECIDING_BYTES: usize = 1 << 16;

/// Finds the functions that a model's nodes call.
pub struct Callees<'a>(Functions<'a>);

impl<'a> Callees<'a> {
    pub fn new(model: &'a Model) -> Self {
        Self(Functions::new(model))
    }

    /// An operator of the same name comes before a function.
    pub fn of(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        self.0.of(node).filter(|_| ops::lowering(node).is_none())
    }
}

/// What gives meaning to the nodes of the model, or of one call of a function. Threads can share it.
pub struct Context<'a> {
    opset: Option<i64>,
    attributes: HashMap<&'a str, &'a proto::Attribute>,
}

impl<'a> Context<'a> {
    pub fn new(model: &Model) -> Self {
        Self { opset: model.opset(), attributes: HashMap::new() }
    }

    /// That of the function's nodes, where `node` calls it.
    pub fn call(&self, node: &'a proto::Node, function: &'a proto::Function) -> Result<Self> {
        signature::check_call(node, function)?;
        let defaults = function.defaults.iter().map(|attribute| (&*attribute.name, attribute));
        let given = node.attributes.iter().filter_map(|attribute| Some((&*attribute.name, self.resolve(attribute)?)));
        Ok(Self { opset: proto::version(&function.opsets).or(self.opset), attributes: defaults.chain(given).collect() })
    }

    fn resolve(&self, attribute: &'a proto::Attribute) -> Option<&'a proto::Attribute> {
        match &*attribute.reference {
            "" => Some(attribute),
            reference => self.attributes.get(reference).copied(),
        }
    }

    /// An attribute of a node. It must have this [kind](proto::kind), which `what` describes.
    pub fn attribute(
        &self,
        node: &'a proto::Node,
        name: &str,
        kind: i32,
        what: &str,
    ) -> Result<Option<&'a proto::Attribute>> {
        match node.attributes.iter().find(|attribute| attribute.name == name).and_then(|found| self.resolve(found)) {
            Some(attribute) if attribute.kind != kind => fail!(Graph, "the attribute `{name}` must be {what}"),
            attribute => Ok(attribute),
        }
    }

    /// Checks the inputs and the attributes that an operator has.
    pub fn check(&self, node: &proto::Node) -> Result<Operator> {
        Operator::of(node, self.opset)
    }
}

/// Why a node was not imported.
pub struct Refusal {
    pub error: Error,
    /// Whether it needs elements that are not known while planning.
    pub lacks_elements: bool,
}

/// Builds the graph of one stage.
pub struct StageImporter<'a> {
    importer: Importer,
    functions: Rc<Functions<'a>>,
}

impl<'a> StageImporter<'a> {
    /// `graph` has an open block.
    pub fn new(model: &'a Model, graph: Graph, settings: Settings) -> Self {
        let importer = Importer { deciding: Some(Deciding::default()), ..Importer::new(graph, settings) };
        Self { importer, functions: Rc::new(Functions::new(model)) }
    }

    fn deciding(&mut self) -> &mut Deciding {
        self.importer.deciding.get_or_insert_default()
    }

    /// A tensor that is uploaded, unless its `bytes` come to decide something.
    pub fn input(&mut self, name: &str, ty: Type, bytes: &[u8], decides: Decides) -> Result<Value> {
        let input = self.importer.graph.get_mut().leaf(Some(name), ty, Origin::Input)?;
        if bytes.len() <= DECIDING_BYTES {
            self.deciding().inputs.insert(input, (decides, bytes.into()));
        }
        Ok(input)
    }

    pub fn constant(&self, ty: Type, bytes: &[u8]) -> Result<Value> {
        Ok(self.importer.constant(ty, bytes.to_vec())?.value)
    }

    pub fn weight(&mut self, name: &str, ty: Type, contents: Contents) -> Result<Value> {
        let initial = Initial::Bytes(contents.clone());
        let weight = self.importer.graph.get_mut().variable(name, ty, initial, Role::Weight)?;
        self.importer.settings.offered.insert(weight, contents);
        Ok(weight)
    }

    pub fn initializer(&self, initializer: Initializer<'_>) -> Result<Value> {
        Ok(self.importer.initializer(initializer)?.value)
    }

    /// Imports a node. `around` has the names that its graphs take from around them.
    pub fn node(
        &mut self,
        (node, operator): (&'a proto::Node, Operator),
        context: &Context<'a>,
        location: SourceLocation,
        inputs: Vec<Item>,
        around: Vec<(&str, Item)>,
    ) -> Result<Vec<Item>, Refusal> {
        let graph = self.importer.graph.get_mut();
        graph.location = location;
        let node_start = node.graphs().next().is_none().then_some(graph.values().len());
        self.deciding().node_start = node_start;

        let importer = &self.importer;
        let frame =
            Frame { opset: context.opset, functions: self.functions.clone(), attributes: context.attributes.clone() };
        let items = around.into_iter().map(|(name, item)| (name.into(), item)).collect();
        let scope = Scope { items: RefCell::new(items), ..Scope::default() };
        let spent = importer.nodes.get();
        importer.lacks_elements.set(false);
        let results = importer.lower(node, operator, inputs, &scope, &frame);
        results.and_then(|results| results.into_iter().map(|item| self.constant_if_empty(item)).collect()).map_err(
            |error| {
                importer.nodes.set(spent);
                Refusal { error, lacks_elements: importer.lacks_elements.get() }
            },
        )
    }

    /// Nothing needs to be computed for a tensor without elements.
    fn constant_if_empty(&self, item: Item) -> Result<Item> {
        let Item::Tensor(value) = item else { return Ok(item) };
        let tensor = self.importer.tensor(value);
        if tensor.elements() > 0 {
            return Ok(item);
        }
        Ok(Item::Tensor(self.importer.constant(tensor.ty(), Vec::new())?.with_bits(tensor.bits()).value))
    }

    pub fn ty(&self, value: Value) -> Type {
        self.importer.tensor(value).ty()
    }

    /// The bits of an element, if they are fewer than a byte's.
    pub fn bits(&self, value: Value) -> Option<usize> {
        self.importer.tensor(value).bits()
    }

    pub fn set_bits(&self, value: Value, bits: Option<usize>) {
        self.importer.tensor(value).with_bits(bits);
    }

    pub fn is_constant(&self, value: Value) -> bool {
        self.importer.tensor(value).is_constant()
    }

    /// The elements of a small constant that later stages can take as one: a list of sizes or flags, or a literal.
    pub fn known(&self, value: Value) -> Option<Contents> {
        let tensor = self.importer.tensor(value);
        let is_known = tensor.elements() <= limits::RANK
            && tensor.is_constant()
            && (!tensor.dtype().is_float() || tensor.is_at_hand());
        is_known.then(|| tensor.contents().ok())?
    }

    pub fn finish(self) -> Graph {
        self.importer.graph.into_inner()
    }
}
