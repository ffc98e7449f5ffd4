-- What the caller lacks to protect KEYS[1], whose lease is ARGV[1]. Changes nothing.
local key = KEYS[1]
local lacking = denied(key)
for _, command in ipairs({ 'multi', 'exec' }) do
  if not may(command) then table.insert(lacking, '+' .. command) end
end
if may('set', key, '', '?') and not may('set', ARGV[1], '', '?') then
  table.insert(lacking, 'a key pattern that ends in *, for leases')
end
return lacking
