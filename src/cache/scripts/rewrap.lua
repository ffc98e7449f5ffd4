-- Follows a command that may have deleted a key, or left a value that starts with the magic.
-- ARGV has the keys' leases. It is kept short for the same reason as unwrap.lua.
local call = redis.pcall
for i, key in ipairs(KEYS) do
  local head = call('getrange', key, '0', '7')
  if head == '' then call('set', ARGV[i], '1:void', 'xx', 'keepttl') end
  if head == MAGIC then
    local rest = call('get', key)
    call('set', key, head .. '\1' .. ('\0'):rep(25) .. struct.pack('>I4', #rest) .. rest, 'keepttl')
  end
end
