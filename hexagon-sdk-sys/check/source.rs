//! Reduces Rust source, ours or bindgen's, to what the calling convention sees.

use std::collections::{BTreeMap, HashMap};
use syn::{BinOp, Expr, FnArg, ForeignItem, Item, Lit, ReturnType, Stmt, Type, UnOp};

/// What some source files declare.
#[derive(Default)]
pub struct Declarations {
    /// Each function's signature and each constant's value, as comparable text.
    pub facts: BTreeMap<String, String>,
    /// The arguments of each `assert_layout!`, without spaces.
    pub layouts: Vec<String>,
    aliases: HashMap<String, Type>,
    pointer_bytes: usize,
}

pub fn constant(value: u32) -> String {
    format!("{value:#x}")
}

impl Declarations {
    /// Collects the constants, function signatures and layout assertions of some Rust `sources`, ours or bindgen's, in a
    /// form that can be compared. `pointer_bytes` is the size of a pointer on the processor that they are for.
    pub fn parse(sources: &[&str], pointer_bytes: usize) -> syn::Result<Self> {
        let mut found = Self { pointer_bytes, ..Self::default() };
        let mut items = Vec::new();
        for source in sources {
            items.extend(syn::parse_file(source)?.items);
        }
        // A signature may use an alias that is declared after it.
        for item in &items {
            if let Item::Type(alias) = item {
                found.aliases.insert(alias.ident.to_string(), (*alias.ty).clone());
            }
        }
        items.iter().try_for_each(|item| found.add(item))?;
        Ok(found)
    }

    /// Records what an item declares, so that our bindings can be compared with bindgen's of the C headers. A constant's value
    /// or a function's signature goes into `facts` under its name, and an `assert_layout!` into `layouts`. Other items are
    /// ignored.
    fn add(&mut self, item: &Item) -> syn::Result<()> {
        match item {
            Item::Const(item) => match &*item.expr {
                // `const _: () = { ... }` holds the layouts that apply to one target only.
                Expr::Block(block) => {
                    for statement in &block.block.stmts {
                        if let Stmt::Macro(call) = statement {
                            self.add_macro(&call.mac)?;
                        }
                    }
                }
                value => self.facts.extend(evaluate(value).map(|value| (item.ident.to_string(), constant(value)))),
            },
            Item::Macro(call) => self.add_macro(&call.mac)?,
            Item::ForeignMod(block) => {
                for item in &block.items {
                    let ForeignItem::Fn(function) = item else { continue };
                    let types = function.sig.inputs.iter().filter_map(|input| match input {
                        FnArg::Typed(input) => Some(&*input.ty),
                        FnArg::Receiver(_) => None,
                    });
                    let signature = self.signature(types, &function.sig.output);
                    let dots = if function.sig.variadic.is_some() { " variadic" } else { "" };
                    self.facts.insert(function.sig.ident.to_string(), signature + dots);
                }
            }
            // The host's functions are pointer types in lower case, like their symbols.
            Item::Type(alias) if alias.ident.to_string().starts_with(char::is_lowercase) => {
                if let Type::BareFn(function) = &*alias.ty {
                    let signature = self.signature(function.inputs.iter().map(|input| &input.ty), &function.output);
                    self.facts.insert(alias.ident.to_string(), signature);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Records a call of one of the crate's two macros that declare something. `assert_layout!` gives a struct's size and
    /// offsets. `weak!` holds function declarations, which are parsed as an `extern` block. Other macros are ignored.
    fn add_macro(&mut self, call: &syn::Macro) -> syn::Result<()> {
        if call.path.is_ident("assert_layout") {
            self.layouts.push(call.tokens.to_string().split_whitespace().collect());
        } else if call.path.is_ident("weak") {
            self.add(&syn::parse_str(&format!("extern {{ {} }}", call.tokens))?)?;
        }
        Ok(())
    }

    /// A function's signature as comparable text, with each type reduced to the way in which it is passed.
    fn signature<'a>(&self, inputs: impl Iterator<Item = &'a Type>, output: &ReturnType) -> String {
        let inputs = inputs.map(|ty| self.class(ty)).collect::<Vec<_>>().join(", ");
        match output {
            ReturnType::Default => format!("fn({inputs})"),
            ReturnType::Type(_, ty) => format!("fn({inputs}) -> {}", self.class(ty)),
        }
    }

    /// Names the way in which a type is passed. Integers of up to 32 bits are all passed alike, whatever their sign.
    fn class(&self, ty: &Type) -> String {
        let Type::Path(path) = ty else { return "pointer".into() };
        let name = path.path.segments.last().map(|segment| segment.ident.to_string()).unwrap_or_default();
        match (name.as_str(), self.aliases.get(&name)) {
            (_, Some(target)) => self.class(target),
            ("Option", _) => "pointer".into(),
            ("i8" | "u8" | "i16" | "u16" | "i32" | "u32", _) => "int32".into(),
            ("c_char" | "c_schar" | "c_uchar" | "c_short" | "c_ushort" | "c_int" | "c_uint", _) => "int32".into(),
            ("i64" | "u64" | "c_longlong" | "c_ulonglong", _) => "int64".into(),
            ("isize" | "usize" | "c_long" | "c_ulong", _) => format!("int{}", 8 * self.pointer_bytes),
            _ => name,
        }
    }
}

/// Computes a constant that is made of literals, negation and `<<`. Any other is not compared.
fn evaluate(value: &Expr) -> Option<u32> {
    match value {
        Expr::Lit(syn::ExprLit { lit: Lit::Int(int), .. }) => int.base10_parse().ok(),
        Expr::Unary(syn::ExprUnary { op: UnOp::Neg(_), expr, .. }) => Some(evaluate(expr)?.wrapping_neg()),
        Expr::Binary(syn::ExprBinary { op: BinOp::Shl(_), left, right, .. }) => {
            evaluate(left)?.checked_shl(evaluate(right)?)
        }
        _ => None,
    }
}
