//! `derive(Module)`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{Data, DeriveInput, Error, Field, Member, Result, ext::IdentExt, parse_quote, spanned::Spanned};

fn is_skipped(field: &Field) -> Result<bool> {
    let mut skipped = false;
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("module")) {
        attribute.parse_nested_meta(|option| {
            skipped = option.path.is_ident("skip");
            if skipped { Ok(()) } else { Err(option.error("the only option is `#[module(skip)]`")) }
        })?;
    }
    Ok(skipped)
}

pub fn expand(item: &DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &item.data else {
        return Err(Error::new_spanned(&item.ident, "only a struct can derive `Module`"));
    };
    let mut module_generics = item.generics.clone();
    let mut default_generics = item.generics.clone();
    let mut registrations = Vec::new();
    let mut visits = Vec::new();
    let mut defaults = Vec::new();
    for (field, member) in data.fields.iter().zip(data.fields.members()) {
        let field_type = &field.ty;
        // The binder makes the bound a condition, so a struct without defaults still derives `Module`.
        let default_bounds = &mut default_generics.make_where_clause().predicates;
        if is_skipped(field)? {
            default_bounds.push(parse_quote!(for<'any> #field_type: ::core::default::Default));
            defaults.push(quote!(#member: ::core::default::Default::default()));
            continue;
        }
        default_bounds.push(parse_quote!(for<'any> #field_type: ::tilewright::DefaultModule));
        defaults.push(quote!(#member: ::tilewright::DefaultModule::default_module()));
        if item.generics.type_params().next().is_some() {
            module_generics.make_where_clause().predicates.push(parse_quote!(#field_type: ::tilewright::Module));
        }
        let name = match &member {
            Member::Named(name) => name.unraw().to_string(),
            Member::Unnamed(position) => position.index.to_string(),
        };
        // Errors point at the field's type, but names must not resolve there: a macro may have passed it in.
        let span = Span::call_site().located_at(field_type.span());
        registrations.push(quote_spanned!(span=> scope.child(#name, &mut self.#member);));
        visits.push(quote_spanned!(span=> list.add(&self.#member);));
    }
    let name = &item.ident;
    let (parameters, arguments, module_bounds) = module_generics.split_for_impl();
    let default_bounds = &mut default_generics.make_where_clause().predicates;
    default_bounds.push(parse_quote!(Self: ::tilewright::Module));
    Ok(quote! {
        #[allow(unused_variables)]
        impl #parameters ::tilewright::Module for #name #arguments #module_bounds {
            fn __register(&mut self, scope: &::tilewright::__private::Scope<'_>) {
                #(#registrations)*
            }

            fn __parameters(&self, list: &mut ::tilewright::__private::ParameterList) {
                #(#visits)*
            }
        }

        impl #parameters ::tilewright::DefaultModule for #name #arguments where #default_bounds {
            fn default_module() -> Self {
                Self { #(#defaults),* }
            }
        }
    })
}
