//! Inlining is what compiles a body once for each instruction set. Code that stays apart has no vector instructions.

use syn::visit_mut::{self, VisitMut};
use syn::{Expr, ItemFn, Local, parse_quote, punctuated::Punctuated};

use super::signature::takes_handle;

/// The function as it is emitted. One that takes the `Simd` handle has its closures and its vector helpers inlined too.
pub fn inlined(function: &ItemFn) -> ItemFn {
    let mut function = function.clone();
    if takes_handle(&function.sig) {
        force(&mut function);
        Inner.visit_block_mut(&mut function.block);
    } else if !function.attrs.iter().any(|attribute| attribute.path().is_ident("inline")) {
        force(&mut function);
    }
    function
}

fn force(function: &mut ItemFn) {
    function.attrs.retain(|attribute| !attribute.path().is_ident("inline"));
    function.attrs.push(parse_quote!(#[inline(always)]));
}

/// Marks `expr` if it is a closure without attributes, and returns whether it did.
fn mark(expr: &mut Expr) -> bool {
    let Expr::Closure(closure) = expr else { return false };
    let is_plain = closure.attrs.is_empty();
    closure.attrs.extend(is_plain.then(|| parse_quote!(#[inline(always)])));
    is_plain
}

fn mark_arguments(arguments: &mut Punctuated<Expr, syn::Token![,]>) {
    arguments.iter_mut().for_each(|argument| _ = mark(argument));
}

struct Inner;

// Stable Rust allows an attribute on a closure only where that is an argument.
impl VisitMut for Inner {
    fn visit_item_fn_mut(&mut self, function: &mut ItemFn) {
        if takes_handle(&function.sig) {
            force(function);
            self.visit_block_mut(&mut function.block);
        }
    }

    fn visit_expr_call_mut(&mut self, call: &mut syn::ExprCall) {
        visit_mut::visit_expr_call_mut(self, call);
        mark_arguments(&mut call.args);
    }

    fn visit_expr_method_call_mut(&mut self, call: &mut syn::ExprMethodCall) {
        visit_mut::visit_expr_method_call_mut(self, call);
        mark_arguments(&mut call.args);
    }

    fn visit_local_mut(&mut self, local: &mut Local) {
        visit_mut::visit_local_mut(self, local);
        // A type annotation guides the closure's signature, and a call would come between the two.
        if let (Some(init), syn::Pat::Ident(_)) = (&mut local.init, &local.pat)
            && mark(&mut init.expr)
        {
            let closure = &init.expr;
            *init.expr = parse_quote!(::core::convert::identity(#closure));
        }
    }
}
