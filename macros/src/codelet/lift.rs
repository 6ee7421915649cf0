//! Rewrites an element codelet's body to work on any number type, with `if` as a select.
//!
//! A local is *varying* if it may depend on the arguments. An expression that mentions none stays ordinary Rust.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::visit::Visit;
use syn::visit_mut::{self, VisitMut};
use syn::{
    BinOp, Block, Error, Expr, ExprBinary, ExprIf, Ident, Lit, Local, Pat, Result, Stmt, Type, UnOp, spanned::Spanned,
};

const METHODS: &str = "abs atan ceil clamp cos detach erf exp exp2 floor fract is_finite is_infinite is_nan ln ln_1p log10 log2 \
    max maximum min minimum mul_add powf powi recip relu round_ties_even sigmoid signum sin sqrt tan tanh to_f32 trunc";
const INTEGER_METHODS: &str =
    "abs clamp max min pow rem_euclid rotate_left rotate_right signum wrapping_add wrapping_mul wrapping_sub";

/// The body of a codelet, lifted. `floats` are the names that mean `f32`.
pub fn lift(block: &Block, real: &Ident, floats: &[Ident], arguments: &[&Pat]) -> Result<TokenStream> {
    let mut block = block.clone();
    ToF32(floats).visit_block_mut(&mut block);
    let mut exit = FirstReturn(None);
    exit.visit_block(&block);
    if let Some(token) = exit.0 {
        return refuse(token, "a codelet cannot `return` early: end with `if condition { a } else { b }`");
    }
    // A mutable integer is taken for a plain counter, which can index an array, until it turns out to vary.
    let mut varying_integers = Vec::new();
    loop {
        let known = varying_integers.len();
        let mut lifter =
            Lifter { real, varying_integers, locals: Vec::new(), guard: None, left_sides: Vec::new(), conditions: 0 };
        arguments.iter().for_each(|pattern| lifter.declare(pattern, true));
        let outcome = lifter.block(&block);
        varying_integers = lifter.varying_integers;
        if outcome.is_ok() || varying_integers.len() == known {
            return outcome;
        }
    }
}

struct Lifter<'a> {
    real: &'a Ident,
    /// The mutable integers that are given a varying value, or are changed in an `if` that varies.
    varying_integers: Vec<Ident>,
    /// Every local in scope, and whether it varies. Later ones shadow earlier ones.
    locals: Vec<(Ident, bool)>,
    /// The mask of the elements that reach this point, inside an `if` that varies.
    guard: Option<Ident>,
    /// The masks of the elements that reach this point on the right of `&&` or `||`.
    left_sides: Vec<Ident>,
    conditions: usize,
}

fn refuse<T>(tokens: impl ToTokens, message: &str) -> Result<T> {
    Err(Error::new_spanned(tokens, message))
}

impl Lifter<'_> {
    /// Refuses `effect`, and notes that the locals which it assigns vary, for another attempt.
    fn refuse_assignment<T>(&mut self, effect: &Expr, places: Vec<Ident>, message: &str) -> Result<T> {
        for place in places {
            if !self.varying_integers.contains(&place) {
                self.varying_integers.push(place);
            }
        }
        refuse(effect, message)
    }

    /// A name for the mask of one more condition.
    fn mask_name(&self, name: &str) -> Ident {
        format_ident!("{name}_{}", self.conditions, span = Span::mixed_site())
    }

    fn declare(&mut self, pattern: &Pat, varies: bool) {
        struct Names<'a>(&'a mut Vec<(Ident, bool)>, bool);
        impl Visit<'_> for Names<'_> {
            fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
                self.0.push((pattern.ident.clone(), self.1));
            }
        }
        Names(&mut self.locals, varies).visit_pat(pattern);
    }

    fn varies(&self, code: &impl ToTokens) -> bool {
        let mut dots = 0;
        code.to_token_stream().into_iter().any(|token| {
            // One dot starts a field or a method, and two a range.
            let is_member = dots == 1;
            dots = if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == '.') { dots + 1 } else { 0 };
            match token {
                TokenTree::Ident(name) => {
                    !is_member && self.locals.iter().rfind(|local| local.0 == name).is_some_and(|local| local.1)
                }
                TokenTree::Group(group) => self.varies(&group.stream()),
                // A format string can name a local.
                TokenTree::Literal(text) => self.locals.iter().any(|(name, varies)| {
                    *varies && ["}", ":"].iter().any(|end| text.to_string().contains(&format!("{{{name}{end}")))
                }),
                _ => false,
            }
        })
    }

    /// A block whose value is lifted.
    fn block(&mut self, block: &Block) -> Result<TokenStream> {
        let outer_locals = self.locals.len();
        let mut statements = TokenStream::new();
        for (index, statement) in block.stmts.iter().enumerate() {
            statements.extend(match statement {
                Stmt::Local(local) => self.local(local)?,
                Stmt::Expr(value, None) if index + 1 == block.stmts.len() && !self.is_effect(value) => {
                    self.lifted(value)?
                }
                Stmt::Expr(effect, _) if self.guard.is_some() && !self.varies(effect) => {
                    return self.refuse_assignment(effect, assigned(effect), BOTH_BRANCHES);
                }
                Stmt::Expr(effect, _) => self.expr(effect).map(|effect| quote!(#effect;))?,
                Stmt::Macro(invocation) if self.guard.is_some() || self.varies(invocation) => {
                    return refuse(&invocation.mac.path, MACROS);
                }
                other => other.to_token_stream(),
            });
        }
        self.locals.truncate(outer_locals);
        Ok(quote_spanned!(block.span()=> { #statements }))
    }

    fn is_effect(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Assign(_) | Expr::ForLoop(_) | Expr::Break(_) | Expr::Continue(_) => true,
            Expr::Binary(binary) => without_assignment(binary.op).is_some(),
            _ => false,
        }
    }

    fn local(&mut self, local: &Local) -> Result<TokenStream> {
        let Some(init) = local.init.as_ref().filter(|init| init.diverge.is_none()) else {
            return refuse(
                local,
                "a codelet's `let` needs a plain value: write `let y = if condition { a } else { b };`",
            );
        };
        let (pattern, annotation) = match &local.pat {
            Pat::Type(typed) => (&*typed.pat, Some(&*typed.ty)),
            pattern => (pattern, None),
        };
        // A mutable float may be given a varying value later.
        let is_counter = annotation
            .map_or(matches!(&*init.expr, Expr::Lit(literal) if matches!(literal.lit, Lit::Int(_))), |annotation| {
                super::is_named(annotation, |name| name.to_string().starts_with(['i', 'u']))
            });
        let is_mutable = pattern
            .to_token_stream()
            .to_string()
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .any(|word| word == "mut");
        let is_known_to_vary = matches!(pattern, Pat::Ident(own) if self.varying_integers.contains(&own.ident));
        let varies = self.varies(&init.expr) || is_mutable && (!is_counter || is_known_to_vary);
        let attributes = &local.attrs;
        let statement = if varies {
            // An integer's type decides where it wraps around.
            let integer = annotation.filter(|annotation| is_integer(annotation));
            let annotation = integer.map(|integer| quote!(: ::tilewright::__private::Whole<_, #integer>));
            self.lifted(&init.expr).map(|value| quote!(#(#attributes)* let #pattern #annotation = #value;))?
        } else {
            self.expr(&init.expr).map(|_| quote!(#local))?
        };
        self.declare(pattern, varies);
        Ok(statement)
    }

    /// `expr` as a varying value, even if it is a constant.
    fn lifted(&mut self, expr: &Expr) -> Result<TokenStream> {
        let real = self.real;
        let value = self.expr(expr)?;
        Ok(quote_spanned!(expr.span()=> ::tilewright::__private::Lift::lift(#value, #real)))
    }

    fn list<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<TokenStream>> {
        exprs.into_iter().map(|expr| self.lifted(expr)).collect()
    }

    fn constant<'e>(&self, expr: &'e Expr, message: &str) -> Result<&'e Expr> {
        if self.varies(expr) { refuse(expr, message) } else { Ok(expr) }
    }

    fn expr(&mut self, expr: &Expr) -> Result<TokenStream> {
        if !self.varies(expr) {
            if self.guard.is_some() && assigns(expr) {
                return self.refuse_assignment(expr, assigned(expr), BOTH_BRANCHES);
            }
            return Ok(expr.to_token_stream());
        }
        let span = expr.span();
        Ok(match expr {
            Expr::Path(_) => expr.to_token_stream(),
            Expr::Paren(syn::ExprParen { expr, .. }) | Expr::Group(syn::ExprGroup { expr, .. }) => {
                self.expr(expr).map(|inner| quote_spanned!(span=> (#inner)))?
            }
            Expr::Block(block) if block.label.is_none() => self.block(&block.block).map(|block| quote!((#block)))?,
            Expr::Tuple(tuple) => self.list(&tuple.elems).map(|parts| quote_spanned!(span=> (#(#parts,)*)))?,
            Expr::Array(array) => self.list(&array.elems).map(|parts| quote_spanned!(span=> [#(#parts),*]))?,
            Expr::Repeat(syn::ExprRepeat { expr, len, .. }) => {
                self.lifted(expr).map(|part| quote_spanned!(span=> [#part; #len]))?
            }
            Expr::Field(syn::ExprField { base, member, .. }) => self.expr(base).map(|base| quote!(#base.#member))?,
            Expr::Index(indexing) => {
                let index = self.constant(
                    &indexing.index,
                    "an index cannot depend on a codelet's arguments: use `gather`, or a slice codelet. Declare a counter as `let mut i: usize`",
                )?;
                self.expr(&indexing.expr).map(|base| quote_spanned!(span=> #base[#index]))?
            }
            Expr::Unary(syn::ExprUnary { op: op @ (UnOp::Neg(_) | UnOp::Not(_)), expr, .. }) => {
                self.expr(expr).map(|value| quote!((#op #value)))?
            }
            Expr::Binary(binary) => self.binary(binary)?,
            Expr::Assign(assignment) => {
                let value = self.lifted(&assignment.right)?;
                self.assign(&assignment.left, value)?
            }
            Expr::If(branch) => self.branch(branch)?,
            Expr::ForLoop(syn::ExprForLoop { label, pat, expr: range, body, .. }) => {
                let over_values = matches!(**range, Expr::Array(_) | Expr::Path(_)) && self.varies(range);
                let range = match over_values {
                    true => self.expr(range)?,
                    false => self
                        .constant(range, "a loop's bounds cannot depend on a codelet's arguments: use constants")?
                        .to_token_stream(),
                };
                let outer_locals = self.locals.len();
                self.declare(pat, over_values);
                let body = self.block(body)?;
                self.locals.truncate(outer_locals);
                quote_spanned!(span=> #label for #pat in #range #body)
            }
            Expr::MethodCall(call) => {
                let method = &call.method;
                if !METHODS.split_whitespace().chain(INTEGER_METHODS.split_whitespace()).any(|known| method == known) {
                    let [floats, integers] =
                        [METHODS, INTEGER_METHODS].map(|known| Vec::from_iter(known.split_whitespace()).join(", "));
                    let known = format!("{floats}; or, for integers: {integers}");
                    return refuse(
                        method,
                        &format!("a codelet has no vector code for `{method}`; build it from: {known}"),
                    );
                }
                let receiver = self.lifted(&call.receiver)?;
                let arguments = match call.args.first() {
                    Some(exponent) if method == "powi" => {
                        vec![self.constant(exponent, "`powi` needs a constant: use `powf`")?.to_token_stream()]
                    }
                    Some(divisor) if method == "rem_euclid" => vec![self.divisor(divisor)?],
                    _ => self.list(&call.args)?,
                };
                quote_spanned!(span=> #receiver.#method(#(#arguments),*))
            }
            Expr::Call(call) => {
                let callee = &call.func;
                let arguments = self.list(&call.args)?;
                // The user's own span puts an error at the call.
                let names = |prefix: &str| {
                    (0..arguments.len()).map(|index| format_ident!("__{prefix}_{index}", span = span)).collect()
                };
                let [passed, taken]: [Vec<Ident>; 2] = ["passed", "taken"].map(names);
                let unknown = vec![quote!(_); arguments.len()];
                quote_spanned!(span=> ({
                    let (#(#passed,)*) = (#(#arguments,)*);
                    let (#(#taken,)*) = ::tilewright::__private::parameters::<(#(#unknown,)*), _>(#callee);
                    #callee(#(#taken.take(#passed)),*)
                }))
            }
            Expr::Cast(cast) if super::is_named(&cast.ty, |name| name == "f32") => {
                self.expr(&cast.expr).map(|value| quote!((#value).to_f32()))?
            }
            Expr::Cast(syn::ExprCast { expr, ty, .. }) if is_integer(ty) => {
                self.expr(expr).map(|value| quote!((#value).to_whole::<#ty>()))?
            }
            Expr::Cast(cast) => {
                return refuse(&cast.ty, "a codelet computes in `f32`, and in integers from 8 to 64 bits");
            }
            Expr::While(repeat) => return refuse(repeat.while_token, LOOPS),
            Expr::Loop(repeat) => return refuse(repeat.loop_token, LOOPS),
            Expr::Match(choice) => {
                return refuse(choice.match_token, "a codelet cannot `match` on its numbers: write `if` and `else`");
            }
            Expr::Closure(_) => {
                return refuse(
                    expr,
                    "a codelet cannot hold a closure over its numbers: write another `#[codelet]` function",
                );
            }
            Expr::Macro(invocation) => return refuse(&invocation.mac.path, MACROS),
            _ => {
                return refuse(
                    expr,
                    "an element codelet has `let`, `if`, `for`, arithmetic, tuples, arrays and calls; for more, write a slice codelet",
                );
            }
        })
    }

    /// The right side of `/` or `%`, which cannot fail for the elements that do not reach it.
    fn divisor(&mut self, divisor: &Expr) -> Result<TokenStream> {
        let divisor = self.lifted(divisor)?;
        let masks = self.guard.iter().chain(&self.left_sides);
        Ok(masks.fold(divisor, |divisor, mask| quote!(::tilewright::__private::Divisor::guarded(#divisor, #mask))))
    }

    /// `left && right` or `left || right`. Both sides run, but the right one cannot fail where the left decides.
    fn logical(&mut self, ExprBinary { left, op, right, .. }: &ExprBinary) -> Result<TokenStream> {
        if assigns(right) {
            return refuse(right, "both sides always run here, so assign in an `if` instead");
        }
        let a = self.lifted(left)?;
        let [first, undecided] = ["first", "undecided"].map(|name| self.mask_name(name));
        self.conditions += 1;
        self.left_sides.push(undecided.clone());
        let b = self.lifted(right)?;
        self.left_sides.pop();
        let (negation, sign) = match op {
            BinOp::And(_) => (None, quote_spanned!(op.span()=> &)),
            _ => (Some(quote!(!)), quote_spanned!(op.span()=> |)),
        };
        Ok(quote!(({
            let #first = #a;
            #[allow(unused_variables)]
            let #undecided = #negation #first;
            #first #sign #b
        })))
    }

    fn binary(&mut self, binary @ ExprBinary { left, op, right, .. }: &ExprBinary) -> Result<TokenStream> {
        if matches!(op, BinOp::And(_) | BinOp::Or(_)) {
            return self.logical(binary);
        }
        let span = op.span();
        let plain = without_assignment(*op);
        let op = plain.unwrap_or(*op);
        let a = self.lifted(left)?;
        let b = if matches!(op, BinOp::Div(_) | BinOp::Rem(_)) { self.divisor(right)? } else { self.lifted(right)? };
        let value = match op {
            BinOp::Lt(_) => quote_spanned!(span=> #a.less(#b)),
            BinOp::Le(_) => quote_spanned!(span=> #a.less_equal(#b)),
            BinOp::Gt(_) => quote_spanned!(span=> #b.less(#a)),
            BinOp::Ge(_) => quote_spanned!(span=> #b.less_equal(#a)),
            BinOp::Eq(_) => quote_spanned!(span=> #a.equal(#b)),
            BinOp::Ne(_) => quote_spanned!(span=> (!#a.equal(#b))),
            BinOp::Rem(_) => quote_spanned!(span=> ::tilewright::__private::Remainder::remainder(#a, #b)),
            _ => quote!((#a #op #b)),
        };
        if plain.is_some() { self.assign(left, value) } else { Ok(value) }
    }

    fn assign(&mut self, place: &Expr, value: TokenStream) -> Result<TokenStream> {
        if !self.varies(place) {
            let message = "this cannot take a value that depends on the arguments: declare it with `let mut`";
            return self.refuse_assignment(place, Vec::from_iter(local_name(place)), message);
        }
        let place = match place {
            Expr::Tuple(_) | Expr::Array(_) => place.to_token_stream(),
            _ => self.expr(place)?,
        };
        Ok(match &self.guard {
            Some(guard) => quote!(#place = ::tilewright::__private::Select::select(#guard, #value, #place)),
            None => quote!(#place = #value),
        })
    }

    fn branch(&mut self, branch: &ExprIf) -> Result<TokenStream> {
        let condition = &branch.cond;
        let otherwise = |lifter: &mut Self| match branch.else_branch.as_ref().map(|(_, otherwise)| &**otherwise) {
            Some(Expr::Block(block)) => lifter.block(&block.block),
            Some(chained) => lifter.block(&syn::parse_quote!({ #chained })),
            None => Ok(quote!({})),
        };
        if !self.varies(condition) {
            let then = self.block(&branch.then_branch)?;
            let otherwise = otherwise(self)?;
            return Ok(quote!((if #condition #then else #otherwise)));
        }
        if let Some(jump) = first_jump(branch) {
            return Err(Error::new(
                jump,
                "elements cannot leave a loop one by one: put the rest of the loop's body in an `if`",
            ));
        }
        let condition = self.lifted(condition)?;
        let [test, taken, skipped] = ["test", "taken", "skipped"].map(|name| self.mask_name(name));
        self.conditions += 1;
        let outer = self.guard.replace(taken.clone());
        let then = self.block(&branch.then_branch)?;
        self.guard = Some(skipped.clone());
        let otherwise = otherwise(self)?;
        let reached = outer.as_ref().map(|outer| quote!(#outer &));
        self.guard = outer;
        Ok(quote!(({
            let #test = #condition;
            #[allow(unused_variables)]
            let #taken = #reached #test;
            let #skipped = #reached !#test;
            ::tilewright::__private::Select::select(#test, #then, #otherwise)
        })))
    }
}

const BOTH_BRANCHES: &str = "both branches of this `if` always run, so only numbers and `bool` may change in them";
const LOOPS: &str = "a codelet's loops need constant bounds: write `for _ in 0..N`, with an `if` inside";
const MACROS: &str = "a codelet cannot use a macro on its numbers: write the expression out, or use a slice codelet";

/// `+` for `+=`, and so on.
fn without_assignment(op: BinOp) -> Option<BinOp> {
    let text = op.to_token_stream().to_string();
    let plain = text.strip_suffix('=').filter(|plain| !["<", ">", "=", "!"].contains(plain))?;
    let tokens = plain.parse::<TokenStream>().ok()?.into_iter().map(|mut token| {
        token.set_span(op.span());
        token
    });
    syn::parse2(tokens.collect()).ok()
}

/// Whether it is one of the integer types that tensors hold.
pub fn is_integer(candidate: &Type) -> bool {
    super::is_named(candidate, |name| {
        ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"].iter().any(|known| name == known)
    })
}

fn local_name(place: &Expr) -> Option<Ident> {
    if let Expr::Path(path) = place { path.path.get_ident().cloned() } else { None }
}

/// For each assignment in `expr`, its target if that is a whole local.
fn targets(expr: &Expr) -> Vec<Option<Ident>> {
    struct Search(Vec<Option<Ident>>);
    impl Visit<'_> for Search {
        fn visit_expr(&mut self, expr: &Expr) {
            match expr {
                Expr::Assign(assignment) => self.0.push(local_name(&assignment.left)),
                Expr::Binary(binary) if without_assignment(binary.op).is_some() => {
                    self.0.push(local_name(&binary.left))
                }
                _ => {}
            }
            syn::visit::visit_expr(self, expr);
        }
    }
    let mut search = Search(Vec::new());
    search.visit_expr(expr);
    search.0
}

fn assigns(expr: &Expr) -> bool {
    !targets(expr).is_empty()
}

fn assigned(expr: &Expr) -> Vec<Ident> {
    targets(expr).into_iter().flatten().collect()
}

fn first_jump(branch: &ExprIf) -> Option<Span> {
    struct Search(Option<Span>);
    impl Visit<'_> for Search {
        fn visit_expr(&mut self, expr: &Expr) {
            if matches!(expr, Expr::Break(_) | Expr::Continue(_)) {
                self.0.get_or_insert(expr.span());
            }
            syn::visit::visit_expr(self, expr);
        }
    }
    let mut search = Search(None);
    search.visit_expr_if(branch);
    search.0
}

struct FirstReturn(Option<syn::Token![return]>);

impl Visit<'_> for FirstReturn {
    fn visit_item(&mut self, _: &syn::Item) {}
    fn visit_expr_closure(&mut self, _: &syn::ExprClosure) {}
    fn visit_expr_return(&mut self, exit: &syn::ExprReturn) {
        self.0.get_or_insert(exit.return_token);
    }
}

/// Every float type computes as `f32`, so a type parameter becomes that, and `T::from_f32(x)` becomes `x`.
struct ToF32<'a>(&'a [Ident]);

impl VisitMut for ToF32<'_> {
    fn visit_item_mut(&mut self, _: &mut syn::Item) {}

    fn visit_path_mut(&mut self, path: &mut syn::Path) {
        visit_mut::visit_path_mut(self, path);
        if let Some(first) = path.segments.first_mut().filter(|first| self.0.contains(&first.ident)) {
            first.ident = Ident::new("f32", first.ident.span());
        }
    }

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        visit_mut::visit_expr_mut(self, expr);
        if let Expr::Call(call) = expr
            && let (1, Some(argument)) = (call.args.len(), call.args.first())
            && call.func.to_token_stream().to_string().replace(' ', "") == "f32::from_f32"
        {
            *expr = syn::parse_quote_spanned!(call.span()=> (#argument));
        }
    }
}
