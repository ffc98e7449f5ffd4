-- Runs a write, and then deletes each of its keys that is in doubt.
-- ARGV has the number of the write's own batch, and how many keys are to be checked. For each of those it
-- has the key's place in KEYS, the name of its mark, and the number that its reader saw. The write follows.
local own, first = ARGV[1], 3 * ARGV[2] + 3
local reply = redis.pcall(unpack(ARGV, first))
if not reply or reply == 0 or type(reply) == 'table' and reply.err then return reply end
for at = 3, first - 1, 3 do
  local mark, seen = redis.pcall('get', ARGV[at + 1]), ARGV[at + 2]
  local last, before = (type(mark) == 'string' and mark or ''):match('^1:(%d+):(%d+)')
  -- A fill may begin by deleting its key, and that is no change.
  if last == own then last = before end
  if seen == 'none' or last and last ~= '0' and last ~= seen then
    redis.pcall('del', KEYS[tonumber(ARGV[at])])
    reply = { ok = 'FENCED' }
  end
end
return reply
