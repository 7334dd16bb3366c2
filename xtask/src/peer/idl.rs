//! Stands in for the SDK's `qaic`: C stubs and a skeleton for an interface whose parameters all have fixed sizes.
//!
//! As with `qaic`, a call's inputs travel in one buffer and its outputs in another, each at its natural alignment.

use anyhow::{Context, Result, bail};

/// Methods 0 and 1 open and close the library.
const FIRST_METHOD: u32 = 2;

/// The generated C files.
pub struct Generated {
    pub header: String,
    pub stub: String,
    pub skeleton: String,
}

/// A parameter of a method, such as `in uint32 count` or `rout uint64 id`.
struct Param<'a> {
    output: bool,
    is_struct: bool,
    ty: &'a str,
    name: &'a str,
}

impl<'a> Param<'a> {
    /// Reads a parameter of an IDL method, such as `in uint32 count`. `rout` marks an output. Its type must have a fixed size:
    /// an integer, or one of the `structs` that the file has defined.
    fn parse(text: &'a str, structs: &[&str]) -> Result<Self> {
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            [way @ ("in" | "rout"), ty, name]
                if structs.contains(&ty) || ["int32", "uint32", "int64", "uint64"].contains(&ty) =>
            {
                Ok(Self { output: way == "rout", is_struct: structs.contains(&ty), ty, name })
            }
            _ => bail!("no stub can be made for the IDL parameter `{}`", text.trim()),
        }
    }

    /// `*` if C passes the parameter by pointer, as it does outputs and structs, and otherwise nothing.
    fn star(&self) -> &'static str {
        if self.output || self.is_struct { "*" } else { "" }
    }
}

/// A method of the interface.
struct Method<'a> {
    /// That of its C function.
    name: String,
    number: u32,
    params: Vec<Param<'a>>,
}

impl<'a> Method<'a> {
    /// Reads a method of the interface `iface`, such as `AEEResult start(in uint32 id)`. Calls name it by `number`.
    fn parse(text: &'a str, iface: &str, number: u32, structs: &[&str]) -> Result<Self> {
        let (head, list) = text.trim().trim_end_matches(')').split_once('(').context("an IDL method has no `(`")?;
        let name = format!("{iface}_{}", head.split_whitespace().last().unwrap_or_default());
        let params = list.split(',').filter(|param| !param.trim().is_empty());
        let params = params.map(|param| Param::parse(param, structs)).collect::<Result<_>>()?;
        Ok(Self { name, number, params })
    }

    /// How many buffers its inputs travel in: 1, or 0 if it has none.
    fn input_buffers(&self) -> u32 {
        self.params.iter().any(|param| !param.output).into()
    }

    /// How many buffers its outputs travel in: 1, or 0 if it has none.
    fn output_buffers(&self) -> u32 {
        self.params.iter().any(|param| param.output).into()
    }

    /// The C variables that travel, in the order of their buffers.
    fn buffers(&self) -> Vec<&'static str> {
        let counts = [("in", self.input_buffers()), ("out", self.output_buffers())];
        counts.into_iter().filter(|&(_, count)| count > 0).map(|(variable, _)| variable).collect()
    }

    /// The word that describes a call to FastRPC. From the top, its bytes are the method and the two counts of buffers.
    fn scalars(&self) -> u32 {
        self.number << 24 | self.input_buffers() << 16 | self.output_buffers() << 8
    }

    /// The declaration of its C function, which is the same on the host and on the DSP.
    fn signature(&self) -> String {
        let mut declared = String::new();
        for param @ Param { output, ty, name, .. } in &self.params {
            declared += &format!(", {}{ty} {}{name}", if *output { "" } else { "const " }, param.star());
        }
        format!("AEEResult {}(remote_handle64 h{declared})", self.name)
    }

    /// Declares `in` and `out`, which have a field for each parameter.
    fn locals(&self) -> String {
        let fields = |output: bool| -> String {
            let params = self.params.iter().filter(|param| param.output == output);
            params.map(|Param { ty, name, .. }| format!("{ty} {name}; ")).collect()
        };
        format!("struct {{ {}}} in = {{}}; struct {{ {}}} out = {{}};", fields(false), fields(true))
    }

    /// Generates the method's C function for the host. That packs the inputs into a struct `in`, makes the FastRPC call, and
    /// unpacks the outputs from a struct `out`. `scalars` is the word that names the method and counts its buffers.
    fn stub(&self) -> String {
        let mut pack = String::new();
        let mut unpack = String::new();
        for param @ Param { output, name, .. } in &self.params {
            if *output {
                unpack += &format!("*{name} = out.{name}; ");
            } else {
                pack += &format!("in.{name} = {}{name}; ", param.star());
            }
        }
        let sent: String = self.buffers().iter().map(|side| format!("{{{{&{side}, sizeof {side}}}}}, ")).collect();
        let signature = self.signature();
        let locals = self.locals();
        let scalars = self.scalars();
        format!(
            "{signature} {{\n {locals} {pack}\n remote_arg args[2] = {{{sent}}};\n \
             int result = remote_handle64_invoke(h, {scalars:#x}, args);\n if (!result) {{ {unpack}}}\n \
             return result;\n}}\n"
        )
    }

    /// Generates the method's `case` in the skeleton, the C function that receives FastRPC calls on the DSP. The case checks
    /// the buffers' sizes, copies the inputs into a struct `in`, calls the implementation, and copies the outputs from a
    /// struct `out`. Its label, `scalars`, is the word that names the method and counts its buffers.
    fn skeleton_case(&self) -> String {
        let mut checks = String::new();
        for (index, side) in self.buffers().iter().enumerate() {
            checks += &format!("if (args[{index}].buf.nLen < sizeof {side}) return AEE_EBADPARM; ");
        }
        let mut passed = String::new();
        for param in &self.params {
            let side = if param.output { "out" } else { "in" };
            // A parameter that is declared as a pointer gets its field's address.
            passed += &format!(", {}{side}.{}", param.star().replace('*', "&"), param.name);
        }
        let name = &self.name;
        let locals = self.locals();
        let scalars = self.scalars();
        let ins = self.input_buffers();
        let outs = self.output_buffers();
        format!(
            "case {scalars:#x}: {{\n {locals} {checks}\n if ({ins}) memcpy(&in, args[0].buf.pv, sizeof in);\n \
             int result = {name}(h{passed});\n if ({outs}) memcpy(args[{ins}].buf.pv, &out, sizeof out);\n \
             return result;\n}}\n"
        )
    }
}

/// Generates the C files of a FastRPC interface: its header, the host's stub and the DSP's skeleton. `idl` is the text of an
/// IDL file, which has some structs and then one interface.
pub fn generate(idl: &str) -> Result<Generated> {
    // Without its directives and comments, the file can be taken as one line.
    let lines = idl.lines().filter(|line| !line.starts_with('#'));
    let text = lines.map(|line| line.split("//").next().unwrap_or(line)).collect::<Vec<_>>().join(" ");
    let (types, interface) = text.split_once("interface ").context("the IDL file has no interface")?;
    let (iface, body) = name_and_body(interface)?;

    let mut header = String::from("#pragma once\n#include <AEEStdErr.h>\n#include <remote.h>\n");
    let mut structs = Vec::new();
    for definition in types.split("struct ").skip(1) {
        let (name, fields) = name_and_body(definition)?;
        header += &format!("typedef struct {name} {{{fields}}} {name};\n");
        structs.push(name);
    }
    header += &format!("C_API int {iface}_open(const char *, remote_handle64 *), {iface}_close(remote_handle64);\n");
    let mut stub = format!(
        "#include \"{iface}.h\"\n\
         int {iface}_open(const char *uri, remote_handle64 *h) {{ return remote_handle64_open(uri, h); }}\n\
         int {iface}_close(remote_handle64 h) {{ return remote_handle64_close(h); }}\n"
    );
    let mut cases = String::new();

    let methods = body.split(';').filter(|method| !method.trim().is_empty());
    for (number, text) in (FIRST_METHOD..).zip(methods) {
        let method = Method::parse(text, iface, number, &structs)?;
        header += &format!("C_API {};\n", method.signature());
        stub += &method.stub();
        cases += &method.skeleton_case();
    }

    // `scalars` is the word that names a call's method and counts its arguments. The two literal cases are FastRPC's own
    // calls: method 0, which opens the library, and method 1, which closes it.
    let skeleton = format!(
        "#include \"{iface}.h\"\n\
         int {iface}_skel_handle_invoke(remote_handle64 h, uint32_t scalars, remote_arg *args) {{\nswitch (scalars) {{\n\
         case 0x00020001: return {iface}_open(args[1].buf.pv, &args[2].h64);\n\
         case 0x01000010: return {iface}_close(args[0].h64);\n{cases}}}\nreturn AEE_EUNSUPPORTED;\n}}\n"
    );
    Ok(Generated { header, stub, skeleton })
}

/// Splits `name ... { body }`.
fn name_and_body(definition: &str) -> Result<(&str, &str)> {
    let parts = || Some((definition.split([' ', ':', '{']).next()?, definition.split_once('{')?.1.split_once('}')?.0));
    parts().with_context(|| format!("cannot read the IDL definition `{definition}`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn methods_are_numbered_from_two_and_announce_only_the_buffers_they_use() {
        let idl = "struct s { uint32 e[8]; };\ninterface i : remote_handle64 { // a comment\n\
                   AEEResult a(in s x, in uint64 y); AEEResult b(); AEEResult c(rout uint32 z); };";
        let Generated { header, stub, skeleton } = generate(idl).unwrap();
        assert!(header.contains("i_a(remote_handle64 h, const s *x, const uint64 y)"), "{header}");
        for scalars in ["0x2010000", "0x3000000", "0x4000100"] {
            assert!(stub.contains(scalars) && skeleton.contains(&format!("case {scalars}")), "{scalars}");
        }
    }

    #[test]
    fn a_parameter_of_varying_size_is_named() {
        let error = generate("interface i { AEEResult a(in string name); };").err().unwrap();
        assert!(error.to_string().contains("`in string name`"), "{error}");
    }
}
