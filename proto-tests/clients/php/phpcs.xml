<?xml version="1.0"?>
<ruleset name="clients">
    <file>.</file>
    <rule ref="PSR12">
        <!-- Each application is one script, which both declares functions and runs them. -->
        <exclude name="PSR1.Files.SideEffects"/>
    </rule>
    <!-- It extends a class of WordPress, and so takes its names. -->
    <rule ref="PSR1.Methods.CamelCapsMethodName">
        <exclude-pattern>RedisObjectCache.php</exclude-pattern>
    </rule>
    <rule ref="Generic.PHP.RequireStrictTypes"/>
    <rule ref="Generic.PHP.Syntax"/>
</ruleset>
