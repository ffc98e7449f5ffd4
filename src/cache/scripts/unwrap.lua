-- Leaves each key's plain value, with the TTL that it would have. A value that starts with the magic stays
-- wrapped, unless there is an ARGV[1].
local function unwrap(key)
  local e = open(key)
  if e and (e.timed or ARGV[1]) then
    drop_window(key, e)
    local value = contents(key)
    redis.call('set', key, ARGV[1] and value or storable(value), 'xx', 'keepttl')
  end
end

-- The keys may be those of several commands, so a failure must not keep the others wrapped.
local failure
for _, key in ipairs(KEYS) do
  local is_done, why = pcall(unwrap, key)
  if not is_done then failure = why.err and why or { err = 'ERR ' .. why } end
end
return failure
