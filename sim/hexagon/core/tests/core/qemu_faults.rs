//! Packets that QEMU 11.1 gets wrong, or whose result the architecture leaves open, recognised by their text.

/// One instruction of a packet.
struct Statement<'a> {
    condition: &'a str,
    body: &'a str,
    result: &'a str,
}

impl<'a> Statement<'a> {
    fn new(text: &'a str) -> Self {
        let (condition, body) = text.strip_prefix("if (").and_then(|rest| rest.split_once(") ")).unwrap_or(("", text));
        Self { condition, body, result: body.split_once('=').map_or("", |(result, _)| result) }
    }

    fn stores(&self) -> bool {
        self.body.starts_with("mem") || self.body.starts_with("alloc") || self.body.starts_with("dczero")
    }

    /// The general and vector registers that it writes.
    fn writes(&self) -> Vec<(char, u32)> {
        let mut written = if self.result.contains('(') { Vec::new() } else { registers(self.result) };
        let address = self.body.split_once('(').map_or("", |(_, address)| address);
        if address.contains("++") || address.split(')').next().is_some_and(|address| address.contains('=')) {
            written.extend(registers(address).first());
        }
        if self.body.contains("alloc") {
            written.extend([29, 30, 31].map(|n| ('r', n)));
        }
        written.extend(self.body.starts_with("call").then_some(('r', 31)));
        written
    }

    fn is_wrong(&self) -> bool {
        let Self { body, result, .. } = *self;
        let target = body.rsplit_once('#').and_then(|(_, number)| number.parse::<u32>().ok());
        [
            // QEMU sets LR before it reads the target.
            body.starts_with("callr") && body.ends_with("r31"),
            // It ignores the low bits of an extended target in some branches, and faults on them in others.
            (body.starts_with("jump") || body.starts_with("call")) && target.is_some_and(|target| target % 4 != 0),
            // It writes one half of a reversed pair, or aborts.
            matches!(registers(result)[..], [('v', high), ('v', low)] if high < low),
            // Its `.tmp` copy reads the result in place of the register.
            result.ends_with(".tmp") && registers(result).iter().any(|r| registers(&body[result.len()..]).contains(r)),
        ]
        .contains(&true)
    }
}

/// The general and vector registers that `text` names, in order.
fn registers(text: &str) -> Vec<(char, u32)> {
    let tokens = text.split(|c: char| !c.is_ascii_alphanumeric() && c != ':');
    let files = tokens.filter_map(|token| Some((token.chars().next()?, token.strip_prefix(['r', 'v'])?)));
    files.flat_map(|(file, numbers)| numbers.split(':').filter_map(move |n| Some((file, n.parse().ok()?)))).collect()
}

/// Whether `text`, some packets in a row, holds one that cannot be compared.
pub fn applies(text: &str) -> bool {
    let scatters = text.contains("vgather") || text.contains("vscatter");
    text.split('{').filter_map(|packet| packet.split_once('}')).any(|(packet, ending)| {
        let statements: Vec<_> = packet.split(';').map(|text| Statement::new(text.trim())).collect();
        let mut pairs =
            statements.iter().enumerate().flat_map(|(n, a)| statements[n + 1..].iter().map(move |b| (a, b)));
        // The end of a pipelined loop writes p3 too.
        (ending.contains("endloop0") && (packet.contains("p3") || packet.contains("c4") || packet.contains("c8")))
            // QEMU drops nothing beyond a region, and offsets that the case itself computes would lie there.
            || (scatters && statements.iter().any(|statement| statement.writes().iter().any(|(file, _)| *file == 'v')))
            || statements.iter().any(Statement::is_wrong)
            || pairs.any(|(first, second)| pair_is_open(first, second))
    })
}

fn pair_is_open(first: &Statement, second: &Statement) -> bool {
    let exclusive =
        format!("!{}", first.condition) == second.condition || format!("!{}", second.condition) == first.condition;
    [
        // Two writes to a register that can both happen.
        !exclusive && first.writes().iter().any(|register| second.writes().contains(register)),
        // Orders that no assembler emits, which put an instruction in a slot that cannot issue it.
        first.stores() && !second.body.contains("mem") && !second.body.contains("alloc"),
        second.body.contains("add(pc") || second.body.split('=').any(is_control_register),
    ]
    .contains(&true)
}

fn is_control_register(operand: &str) -> bool {
    operand.strip_prefix('c').is_some_and(|number| number.starts_with(|c: char| c.is_ascii_digit()))
}
